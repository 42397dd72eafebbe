package io.topicwire.spring;

import io.topicwire.Output;
import io.topicwire.TopicRecord;
import io.topicwire.Transformer;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.ArrayList;
import java.util.List;
import java.util.function.Function;
import org.springframework.aop.support.AopUtils;
import org.springframework.context.ApplicationContext;
import org.springframework.core.GenericTypeResolver;
import org.springframework.core.ResolvableType;
import org.springframework.core.annotation.AnnotatedElementUtils;
import org.springframework.scheduling.annotation.Async;
import org.springframework.util.Assert;
import org.springframework.util.ReflectionUtils;

/** Calls a listener's method with the arguments that it asks for. */
final class ListenerMethod implements Transformer<List<TopicRecord>> {
  private final Object bean;
  private final Method method;
  private final List<Function<List<TopicRecord>, Object>> arguments = new ArrayList<>();

  ListenerMethod(Object bean, Method declared, boolean isBatched, ApplicationContext context) {
    this.bean = bean;
    // The call goes through the bean's proxy, so that its transaction commits before the ack.
    method = AopUtils.selectInvocableMethod(declared, bean.getClass());
    Assert.state(
        !(AopUtils.isCglibProxy(bean) && Modifier.isFinal(method.getModifiers())),
        "it must not be final, since it would run on its bean's proxy, whose fields are null");
    ReflectionUtils.makeAccessible(method);
    Class<?> owner = AopUtils.getTargetClass(bean);
    checkIsDoneOnReturn(declared, owner);
    int values = 0;
    for (var generic : declared.getGenericParameterTypes()) {
      var type = ResolvableType.forType(GenericTypeResolver.resolveType(generic, owner));
      Assert.state(
          !isBatched || type.toClass() == List.class,
          "with batchSize, each parameter must be a List");
      Assert.state(
          isBatched || type.asCollection().resolveGeneric(0) != TopicRecord.class,
          "a list of records needs batchSize");
      var element = isBatched ? type.getGeneric(0) : type;
      values += element.toClass() == TopicRecord.class ? 0 : 1;
      var read = Payloads.reader(element, context);
      arguments.add(
          records -> isBatched ? records.stream().map(read).toList() : read.apply(records.get(0)));
    }
    Assert.state(
        values <= 1,
        "it may take only the value and the TopicRecord, which has the key and the headers");
  }

  /** A record is acked when the method returns, so work that goes on after that could be lost. */
  private static void checkIsDoneOnReturn(Method method, Class<?> owner) {
    boolean isAsync =
        AnnotatedElementUtils.hasAnnotation(method, Async.class)
            || AnnotatedElementUtils.hasAnnotation(owner, Async.class);
    Assert.state(
        !isAsync, "@Async would ack a record before its work is done; set concurrency instead");
    var result = ResolvableType.forMethodReturnType(method, owner);
    Class<?> single = result.toClass() == List.class ? result.resolveGeneric(0) : result.toClass();
    Assert.state(
        single == void.class || single == Output.class,
        "it must return void, an Output or a List of them");
  }

  @Override
  public List<Output> transform(List<TopicRecord> records) throws Exception {
    Object[] values = new Object[arguments.size()];
    for (int at = 0; at < values.length; at++) {
      values[at] = arguments.get(at).apply(records);
    }
    Object result = null;
    try {
      result = method.invoke(bean, values);
    } catch (InvocationTargetException wrapper) {
      ReflectionUtils.rethrowException(wrapper.getCause());
    }
    if (result instanceof List<?> outputs) {
      return outputs.stream().map(Output.class::cast).toList();
    }
    return result == null ? List.of() : List.of((Output) result);
  }
}
