package topicwire

import (
	"context"
	"errors"
	"log/slog"
	"slices"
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

// runner is one of the pool's workers. It goes from record to record until none is ready.
type runner struct {
	ctx        context.Context
	cancel     context.CancelCauseFunc
	deliveries []delivery
	// Zero until its goroutine runs.
	began time.Time
	// Zero until it is overdue.
	giveUpAt time.Time
}

// pool runs handlers on the records of one member, and says what has become of each.
type pool struct {
	*work
	ctx            context.Context
	hasDeadLetters bool
	writer         *writer
	log            *slog.Logger

	mutex   sync.Mutex
	lanes   lanes
	runners map[*runner]bool
	timer   *time.Timer
	running sync.WaitGroup
	// When it last logged its slow calls.
	warnedAt time.Time
	// Nil without takeover.
	journal     *journal
	isSuspended bool
}

func newPool(ctx context.Context, work *work, log *slog.Logger) *pool {
	p := &pool{
		work:           work,
		ctx:            ctx,
		hasDeadLetters: work.open.Retry.GetDeadLetterTopic() != "" || work.open.GetQueue() != nil,
		writer:         newWriter(),
		log:            log,
		lanes: lanes{
			isOrdered: work.open.Order == pb.Order_ORDER_PARTITION,
			batchSize: work.subscription.BatchSize,
			batchWait: work.subscription.BatchWait,
			all:       map[TopicPartition]*lane{},
		},
		runners: map[*runner]bool{},
	}
	if work.open.Takeover != nil {
		p.journal = &journal{}
	}
	return p
}

func (p *pool) add(batch *pb.Batch) {
	from := &source{}
	deliveries := unpack(from, batch.Packed)
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.journal != nil {
		p.journal.receipts = append(p.journal.receipts, batch.Receipt...)
	}
	p.lanes.add(batch, from, deliveries)
	p.dispatch()
}

// release gives back the records that no handler has begun. Once the partitions have moved, it
// also cancels the handlers of the others.
func (p *pool) release(partitions []*pb.TopicPartition, haveMoved bool) {
	listed := setOf(partitions)
	isListed := func(it delivery) bool { return listed[it.partition] }
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.sendRelease(p.lanes.remove(isListed))
	if haveMoved {
		for it := range listed {
			p.lanes.forget(it)
		}
		for runner := range p.runners {
			if context.Cause(runner.ctx) != ErrRevoked && slices.ContainsFunc(runner.deliveries, isListed) {
				p.log.Warn("cancelling a handler", append(whereIs(runner.deliveries), "error", ErrRevoked)...)
				runner.cancel(ErrRevoked)
			}
		}
	}
	p.dispatch()
}

func (p *pool) worksOn(partitions partitionSet) bool {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for runner := range p.runners {
		if slices.ContainsFunc(runner.deliveries, func(it delivery) bool { return partitions[it.partition] }) {
			return true
		}
	}
	return false
}

// wake begins the calls that have waited for a time, or for the end of a pause.
func (p *pool) wake() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.dispatch()
}

// extend restarts the ack timeout of every record that the pool has yet to answer.
func (p *pool) extend() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if ids := p.appendHeld(p.lanes.ids()); len(ids) > 0 {
		p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Extend{Extend: &pb.Extend{Ids: ids}}})
	}
}

// dropWaiting gives no answers, since the next session sends those records again.
func (p *pool) dropWaiting() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.lanes.clear()
}

// suspend cancels every handler, and begins no call until resume.
func (p *pool) suspend() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.isSuspended = true
	for runner := range p.runners {
		runner.cancel(ErrRevoked)
	}
}

func (p *pool) resume() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.isSuspended = false
	p.dispatch()
}

// stop waits for the handlers, so that they do not run beside those of the next pool.
func (p *pool) stop(grace time.Duration) {
	p.suspend()
	if !waitAtMost(&p.running, grace) {
		p.log.Warn("handlers are still running after their session has ended")
	}
}

func waitAtMost(group *sync.WaitGroup, limit time.Duration) bool {
	done := make(chan struct{})
	go func() {
		group.Wait()
		close(done)
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}

func (p *pool) run(runner *runner) {
	p.mutex.Lock()
	runner.began = time.Now()
	deliveries := runner.deliveries
	p.mutex.Unlock()
	defer func() {
		// Only runtime.Goexit leaves the loop with records in hand.
		if deliveries != nil {
			p.advance(runner, failed("the handler called runtime.Goexit"), false)
		}
	}()
	for deliveries != nil {
		deliveries = p.advance(runner, p.handle.call(runner.ctx, deliveries), true)
	}
}

// advance answers the runner's call, and returns its next records if it has any.
func (p *pool) advance(runner *runner, result outcome, canGoOn bool) (next []delivery) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if wasGivenUp := runner.deliveries == nil; wasGivenUp {
		return nil
	}
	p.answer(runner, result)
	if canGoOn && runner.ctx.Err() == nil && !p.status.isPaused.Load() {
		next = p.lanes.take()
	}
	if next == nil {
		p.retire(runner)
	} else {
		// This reads one clock, where time.Now reads two.
		runner.deliveries, runner.began = next, runner.began.Add(time.Since(runner.began))
	}
	p.dispatch()
	return next
}

// dispatch and the methods below it need the mutex.
func (p *pool) dispatch() {
	for len(p.runners) < p.subscription.Concurrency && p.lanes.hasFree() && !p.isSuspended && !p.status.isPaused.Load() {
		deliveries := p.lanes.take()
		if deliveries == nil {
			p.waitForBatch()
			return
		}
		ctx, cancel := context.WithCancelCause(p.ctx)
		runner := &runner{ctx: ctx, cancel: cancel, deliveries: deliveries}
		p.runners[runner] = true
		p.running.Add(1)
		go p.run(runner)
	}
}

func (p *pool) waitForBatch() {
	if p.timer != nil {
		p.timer.Stop()
	}
	p.timer = time.AfterFunc(p.lanes.delay(), p.wake)
}

// appendHeld adds the records that handlers work on, even if they have been cancelled.
func (p *pool) appendHeld(ids []uint64) []uint64 {
	for runner := range p.runners {
		ids = appendIDs(ids, runner.deliveries)
	}
	return ids
}

func (p *pool) retire(runner *runner) {
	runner.cancel(nil)
	runner.deliveries = nil
	delete(p.runners, runner)
	// The next records may wait for its acks.
	p.writer.flush()
	p.running.Done()
}

func (p *pool) answer(runner *runner, result outcome) {
	switch {
	case result.ack != nil:
		p.writer.ackWithOutputs(result.ack)
	case result.failure == nil:
		p.writer.ack(runner.deliveries)
		if p.journal != nil {
			p.journal.ackedIDs = appendIDs(p.journal.ackedIDs, runner.deliveries)
		}
	case context.Cause(runner.ctx) == ErrRevoked:
		p.sendRelease(appendIDs(nil, runner.deliveries))
	case context.Cause(runner.ctx) == ErrOverdue:
		p.sendNack(runner.deliveries, failed(ErrOverdue.Error()))
	default:
		p.sendNack(runner.deliveries, result)
	}
	p.lanes.finish(runner.deliveries, result.failure == nil)
}

func (p *pool) sendNack(deliveries []delivery, result outcome) {
	failure, blamed := result.failure, deliveries
	nack := &pb.Nack{Ids: appendIDs(nil, deliveries), Reason: failure.Reason, AsBatch: p.isBatched}
	nack.DeadLetter = failure.DeadLetter && p.hasDeadLetters
	if failure.Delay > 0 {
		nack.Delay = durationpb.New(min(failure.Delay, maxNackDelay))
	}
	if p.isBatched && failure.Record != nil {
		isNamed := func(it delivery) bool { return it.deliveryKey == failure.Record.delivered }
		if at := slices.IndexFunc(deliveries, isNamed); at >= 0 {
			nack.CulpritId, blamed = deliveries[at].id, deliveries[at:]
		}
	}
	details := []any{"error", failure.Reason}
	if result.stack != nil {
		details = append(details, "stack", string(result.stack))
	}
	p.throttle.log(slog.LevelWarn, "the handler failed", blamed, details...)
	if failure.DeadLetter && !p.hasDeadLetters {
		const fault = "the handler asks for a dead letter, but there is no dead-letter topic, so the record is retried"
		p.throttle.log(slog.LevelError, fault, blamed)
	}
	p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Nack{Nack: nack}})
}

func (p *pool) sendRelease(ids []uint64) {
	if len(ids) > 0 {
		p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Release{Release: &pb.Release{Ids: ids}}})
	}
}
