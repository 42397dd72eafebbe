package topicwire

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	pb "topicwire/v1"
)

const (
	// Notices are left out while this many calls wait. The log has them all.
	maxWaitingCallbacks = 1000
	handlerPollInterval = 10 * time.Millisecond
)

var errUnfinished = errors.New("topicwire: OnRevoked has not returned")

// callbacks runs a consumer's callbacks one after another, in the order of their events.
type callbacks struct {
	subscription *Subscription
	status       *consumerStatus
	// A stop does not cancel it, since OnRevoked has work to do then.
	ctx    context.Context
	cancel context.CancelFunc
	// OnAssigned has succeeded for these, and OnRevoked has not been called since. Only jobs use it.
	held partitionSet

	mutex sync.Mutex
	// The first job is running.
	jobs []func()
	// The server keeps each of these back for the Confirm with this id.
	draining map[TopicPartition]uint64
	// It is set if the last call of OnRevoked has failed, or has yet to return.
	unsaved error
	running sync.WaitGroup
}

func newCallbacks(ctx context.Context, subscription *Subscription, status *consumerStatus) *callbacks {
	c := &callbacks{subscription: subscription, status: status, held: partitionSet{}, draining: map[TopicPartition]uint64{}}
	c.ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	return c
}

func (c *callbacks) onAssigned(assigned []Assignment, confirmID uint64) {
	if confirmID != 0 {
		c.enqueue(false, func() { c.assign(assigned, confirmID) })
	}
}

// onRevoked has no confirmID if the partitions have already moved.
func (c *callbacks) onRevoked(partitions partitionSet, confirmID uint64, pool *pool) {
	c.mutex.Lock()
	for it := range partitions {
		if c.draining[it] = confirmID; confirmID == 0 {
			delete(c.draining, it)
		}
	}
	c.mutex.Unlock()
	c.enqueue(false, func() { c.revoke(partitions, confirmID, pool) })
}

func (c *callbacks) onTopics(topics []string) {
	notify(c, "OnTopics", c.subscription.OnTopics, topics, false)
}

func (c *callbacks) onNotice(notice Notice) {
	notify(c, "OnNotice", c.subscription.OnNotice, notice, true)
}

func notify[Value any](c *callbacks, name string, callback func(Value), value Value, mayDrop bool) {
	if callback != nil {
		c.enqueue(mayDrop, func() {
			// The call has logged its failure, and nothing depends on it.
			_ = c.call(name, func() error { callback(value); return nil })
		})
	}
}

func (c *callbacks) endDrains() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	clear(c.draining)
}

// finish waits for the last calls. It returns an error unless the last OnRevoked has succeeded.
func (c *callbacks) finish() error {
	defer c.cancel()
	waitAtMost(&c.running, handlerGrace)
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.jobs = c.jobs[:min(1, len(c.jobs))]
	return c.unsaved
}

func (c *callbacks) enqueue(mayDrop bool, job func()) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if mayDrop && len(c.jobs) >= maxWaitingCallbacks {
		return
	}
	if c.jobs = append(c.jobs, job); len(c.jobs) == 1 {
		c.running.Go(func() {
			for ; job != nil; job = c.nextJob() {
				job()
			}
		})
	}
}

func (c *callbacks) nextJob() func() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.jobs = slices.Delete(c.jobs, 0, 1); len(c.jobs) == 0 {
		return nil
	}
	return c.jobs[0]
}

func (c *callbacks) assign(assigned []Assignment, confirmID uint64) {
	assigned = slices.DeleteFunc(assigned, func(it Assignment) bool { return c.held[it.TopicPartition] })
	confirm := &pb.Confirm{ConfirmId: confirmID}
	if callback := c.subscription.OnAssigned; callback != nil && len(assigned) > 0 {
		confirm.Failed = nil != c.call("OnAssigned", func() error {
			offsets, err := callback(c.ctx, slices.Clone(assigned))
			for it, offset := range offsets {
				if offset < 0 || it.Partition < 0 || it.Topic == "" || !utf8.ValidString(it.Topic) {
					return errors.Join(err, fmt.Errorf("%q %d cannot begin at the offset %d", it.Topic, it.Partition, offset))
				}
				confirm.Offsets = append(confirm.Offsets, &pb.PartitionOffset{Topic: it.Topic, Partition: &it.Partition, Offset: &offset})
			}
			return err
		})
	}
	if !confirm.Failed {
		for _, it := range assigned {
			c.held[it.TopicPartition] = true
		}
	}
	c.status.confirm(confirm)
}

func (c *callbacks) revoke(partitions partitionSet, confirmID uint64, pool *pool) {
	held := partitionSet{}
	for it := range partitions {
		if c.held[it] {
			held[it] = true
			delete(c.held, it)
		}
	}
	if callback := c.subscription.OnRevoked; callback != nil && len(held) > 0 {
		c.setUnsaved(errUnfinished)
		// The handlers that are left have been cancelled.
		for began := time.Now(); pool.worksOn(held) && time.Since(began) < handlerGrace; {
			time.Sleep(handlerPollInterval)
		}
		c.setUnsaved(c.call("OnRevoked", func() error { return callback(c.ctx, held.sorted(), c.isLost(held, confirmID)) }))
	}
	if confirmID != 0 {
		c.status.confirm(&pb.Confirm{ConfirmId: confirmID})
	}
}

func (c *callbacks) isLost(partitions partitionSet, confirmID uint64) bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for it := range partitions {
		if confirmID == 0 || c.draining[it] != confirmID {
			return true
		}
	}
	return false
}

func (c *callbacks) setUnsaved(err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.unsaved = err
}

// call turns a panic into an error, and reports a failure.
func (c *callbacks) call(name string, callback func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %s\n%s", describe(cause), debug.Stack())
		}
		if err != nil {
			c.status.log.Error(name+" has failed", "error", err)
			c.status.note(err)
		}
	}()
	return callback()
}
