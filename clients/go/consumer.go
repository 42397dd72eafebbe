package topicwire

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"
)

const catchUpRetryDelay = 50 * time.Millisecond

// ErrStopped is what CaughtUp returns if the consumer is stopped first.
var ErrStopped = errors.New("topicwire: the consumer was stopped before it had caught up")

// Consumer is the handle on a running consumer. Any goroutine may use it.
type Consumer struct {
	status *consumerStatus
	// It is done once a stop has been asked for.
	stopping context.Context
	stop     context.CancelFunc
	done     chan struct{}
	// These two are set before done is closed.
	failure    error
	wasStopped bool
}

func (c *Client) start(ctx context.Context, subscription Subscription, handle handler, isBatched bool, connectTimeout time.Duration) (*Consumer, error) {
	if !isBatched {
		subscription.BatchSize = 1
	}
	if err := subscription.fillDefaults(); err != nil {
		return nil, err
	}
	if c.Interceptor != nil {
		group := cmp.Or(subscription.Group, subscription.Queue, subscription.Broadcast)
		handle = handle.interceptedBy(c.Interceptor, group, isBatched)
	}
	status := newStatus(ctx, &subscription, c.logger())
	throttle := &throttle{logger: c.logger(), budgets: map[string]budget{}}
	work := &work{&subscription, subscription.message(isBatched), handle, isBatched, throttle, status}
	consumer := &Consumer{status: status, done: make(chan struct{})}
	consumer.stopping, consumer.stop = context.WithCancel(ctx)
	go func() {
		defer close(consumer.done)
		defer consumer.stop()
		failure := c.keepOpen(consumer.stopping, work, connectTimeout)
		consumer.wasStopped = consumer.stopping.Err() != nil
		if unsaved := status.callbacks.finish(); failure == nil {
			failure = unsaved
		}
		if consumer.failure = failure; failure != nil {
			status.note(failure)
			c.logger().Error("the consumer has failed, and does not try again", "error", failure)
		}
	}()
	return consumer, nil
}

// IsReady says whether it has a session that reaches Kafka, and has been given its partitions, if any.
func (c *Consumer) IsReady() bool {
	c.status.mutex.Lock()
	defer c.status.mutex.Unlock()
	return c.status.isReady && !c.status.lease.isLapsed() && c.stopping.Err() == nil
}

// Partitions returns those that it has now, sorted.
func (c *Consumer) Partitions() []TopicPartition { return c.status.listPartitions() }

// Topics returns those that match, sorted.
func (c *Consumer) Topics() []string {
	c.status.mutex.Lock()
	defer c.status.mutex.Unlock()
	return slices.Clone(c.status.topics)
}

// LastError returns the last failure of a session or a callback since the consumer last became ready.
func (c *Consumer) LastError() error {
	c.status.mutex.Lock()
	defer c.status.mutex.Unlock()
	return c.status.lastError
}

// CaughtUp returns nil when every record that its partitions have now is handled. It waits through
// reconnects and rebalances, and returns an error if ctx or the consumer ends first.
func (c *Consumer) CaughtUp(ctx context.Context) error {
	for isFirst := true; ; isFirst = false {
		if isCaughtUp, err := c.status.catchUp(ctx, isFirst); isCaughtUp || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-c.done:
			if c.failure == nil && c.wasStopped {
				return ErrStopped
			}
			return c.failure
		case <-time.After(catchUpRetryDelay):
		}
	}
}

// Pause lets no handler call begin until Resume. The consumer keeps its partitions.
func (c *Consumer) Pause() { c.status.setPaused(true) }

// Resume ends a Pause.
func (c *Consumer) Resume() { c.status.setPaused(false) }

// IsPaused says whether Pause was called after the last Resume.
func (c *Consumer) IsPaused() bool { return c.status.isPaused.Load() }

// Stop stops it gracefully, and is then like Wait. A handler cancels the context of Start instead.
func (c *Consumer) Stop() error {
	c.stop()
	return c.Wait()
}

// Wait returns when the consumer has ended, with what Consume would return.
func (c *Consumer) Wait() error {
	<-c.done
	return c.failure
}

// Done is closed once the consumer has stopped or failed, and will not try again.
func (c *Consumer) Done() <-chan struct{} { return c.done }
