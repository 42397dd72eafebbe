package topicwire

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "topicwire/v1"
)

// The causes of a handler's cancelled context.
var (
	ErrRevoked = errors.New("topicwire: the record's partition has moved, or its session has ended")
	ErrOverdue = errors.New("topicwire: the handler took longer than MaxProcessingTime")
)

const maxNackDelay = 24 * time.Hour

type partition struct {
	topic string
	index int32
}

// source is what the records of one Batch event share.
type source struct {
	partition
	// When they stop waiting for a batch to fill.
	due time.Time
}

type delivery struct {
	*source
	message *pb.ConsumedRecord
}

type handler func(context.Context, []delivery) ([]Output, error)

// runner is one of the pool's workers. It goes from record to record until none is ready.
type runner struct {
	deliveries []delivery
	// How often extend has found it at these.
	ticks  int
	cancel context.CancelCauseFunc
}

// pool runs handlers on the records of one session, and says what has become of each.
type pool struct {
	ctx            context.Context
	subscription   *Subscription
	hasDeadLetters bool
	handle         handler
	writer         *writer
	log            *slog.Logger

	mutex   sync.Mutex
	waiting []delivery
	runners map[*runner]bool
	timer   *time.Timer
	running sync.WaitGroup
}

func (p *pool) add(batch *pb.Batch) {
	from := &source{partition{batch.Topic, batch.GetPartition()}, time.Now()}
	if !batch.Isolated {
		from.due = from.due.Add(p.subscription.BatchWait)
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, message := range batch.Records {
		p.waiting = append(p.waiting, delivery{from, message})
	}
	p.dispatch()
}

// release gives back the records that no handler has begun.
func (p *pool) release(partitions []*pb.TopicPartition, cancelsOthers bool) {
	listed := map[partition]bool{}
	for _, it := range partitions {
		listed[partition{it.Topic, it.GetPartition()}] = true
	}
	isListed := func(it delivery) bool { return listed[it.partition] }
	p.mutex.Lock()
	defer p.mutex.Unlock()
	var ids []uint64
	p.waiting = slices.DeleteFunc(p.waiting, func(it delivery) bool {
		if isListed(it) {
			ids = append(ids, it.message.Id)
		}
		return isListed(it)
	})
	p.sendRelease(ids)
	for runner := range p.runners {
		if cancelsOthers && slices.ContainsFunc(runner.deliveries, isListed) {
			p.warn("cancelling a handler", runner.deliveries, ErrRevoked)
			runner.cancel(ErrRevoked)
		}
	}
	p.dispatch()
}

// extend restarts the ack timeout of every record whose handler is not overdue.
func (p *pool) extend(interval time.Duration) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	ids := appendIDs(nil, p.waiting)
	for runner := range p.runners {
		taken := time.Duration(runner.ticks) * interval
		runner.ticks++
		if taken < p.subscription.MaxProcessingTime {
			ids = appendIDs(ids, runner.deliveries)
		} else {
			p.warn("cancelling a handler", runner.deliveries, ErrOverdue)
			runner.cancel(ErrOverdue)
		}
	}
	if len(ids) > 0 {
		p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Extend{Extend: &pb.Extend{Ids: ids}}})
	}
}

// stop waits for the handlers, so that they do not run beside those of the next session.
func (p *pool) stop(grace time.Duration) {
	p.mutex.Lock()
	p.waiting = nil
	for runner := range p.runners {
		runner.cancel(ErrRevoked)
	}
	p.mutex.Unlock()
	done := make(chan struct{})
	go func() {
		p.running.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(grace):
		p.log.Warn("handlers are still running after their session has ended")
	}
}

// take and dispatch need the mutex.
func (p *pool) take() []delivery {
	count := min(len(p.waiting), p.subscription.BatchSize)
	if count == 0 || count < p.subscription.BatchSize && time.Now().Before(p.waiting[0].due) {
		return nil
	}
	taken := p.waiting[:count:count]
	p.waiting = p.waiting[count:]
	return taken
}

func (p *pool) dispatch() {
	for len(p.runners) < p.subscription.Concurrency && len(p.waiting) > 0 {
		deliveries := p.take()
		if deliveries == nil {
			p.waitForBatch()
			return
		}
		ctx, cancel := context.WithCancelCause(p.ctx)
		runner := &runner{deliveries: deliveries, cancel: cancel}
		p.runners[runner] = true
		p.running.Go(func() { p.run(ctx, runner, deliveries) })
	}
}

func (p *pool) waitForBatch() {
	if p.timer != nil {
		p.timer.Stop()
	}
	p.timer = time.AfterFunc(time.Until(p.waiting[0].due), func() {
		p.mutex.Lock()
		defer p.mutex.Unlock()
		p.dispatch()
	})
}

func (p *pool) run(ctx context.Context, runner *runner, deliveries []delivery) {
	defer runner.cancel(nil)
	for deliveries != nil {
		outputs, err := p.call(ctx, deliveries)
		switch {
		case err != nil:
			p.fail(deliveries, err, context.Cause(ctx))
		case len(outputs) > 0:
			ack := &pb.Ack{Ids: appendIDs(nil, deliveries), Produce: produceRequests(outputs)}
			p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Ack{Ack: ack}})
		default:
			p.writer.ack(deliveries)
		}
		p.mutex.Lock()
		if deliveries = nil; ctx.Err() == nil {
			deliveries = p.take()
		}
		runner.deliveries, runner.ticks = deliveries, 0
		if deliveries == nil {
			delete(p.runners, runner)
			p.dispatch()
		}
		p.mutex.Unlock()
	}
}

func (p *pool) call(ctx context.Context, deliveries []delivery) (outputs []Output, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return p.handle(ctx, deliveries)
}

func (p *pool) fail(deliveries []delivery, err, cancellation error) {
	if cancellation == ErrRevoked {
		p.sendRelease(appendIDs(nil, deliveries))
		return
	} else if cancellation != nil {
		err = cancellation
	}
	p.warn("the handler failed", deliveries, err)
	nack := &pb.Nack{Ids: appendIDs(nil, deliveries), Reason: strings.ToValidUTF8(err.Error(), "\uFFFD")}
	if choice := (*Nack)(nil); errors.As(err, &choice) {
		nack.DeadLetter = choice.DeadLetter && p.hasDeadLetters
		if choice.Delay > 0 {
			nack.Delay = durationpb.New(min(choice.Delay, maxNackDelay))
		}
	}
	p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Nack{Nack: nack}})
}

func (p *pool) sendRelease(ids []uint64) {
	if len(ids) > 0 {
		p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Release{Release: &pb.Release{Ids: ids}}})
	}
}

func (p *pool) warn(message string, deliveries []delivery, err error) {
	first := newRecord(deliveries[0].source, deliveries[0].message)
	p.log.Warn(message, "topic", first.Topic, "partition", first.Partition, "offset", first.Offset, "error", err)
}

func appendIDs(ids []uint64, deliveries []delivery) []uint64 {
	for _, it := range deliveries {
		ids = append(ids, it.message.Id)
	}
	return ids
}
