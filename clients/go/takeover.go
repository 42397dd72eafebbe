package topicwire

import (
	"context"
	"slices"
	"sync"
	"time"

	pb "topicwire/v1"
)

const (
	leaseTick = 250 * time.Millisecond
	// In leases: how long a stream may be silent at first, and how long headers may take in a hurry.
	firstPatience = 0.5
	hurry         = 0.1
	probeTimeout  = time.Second
	probesApart   = 200 * time.Millisecond
)

// member is the part of a consumer that outlives a stream, for as long as its sessions take each
// other's place.
type member struct {
	pool  *pool
	lease *lease
	// It cancels the handlers and waits for them.
	stop func()
}

func (c *Client) newMember(ctx context.Context, work *work) *member {
	ctx = context.WithoutCancel(ctx)
	pool := newPool(ctx, work, c.logger())
	lease := &lease{pool: pool, patience: firstPatience, settled: make(chan struct{})}
	close(lease.settled)
	ctx, cancel := context.WithCancel(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { repeat(ctx, leaseTick, lease.tick) })
	helpers.Go(func() { repeat(ctx, min(longestWatchInterval, work.subscription.MaxProcessingTime/4), pool.watch) })
	work.status.attach(pool, lease)
	return &member{pool, lease, func() {
		cancel()
		helpers.Wait()
		pool.stop(handlerGrace)
	}}
}

// isStopping is false while the place is kept, since only the next session can commit.
func (m *member) isStopping(stop context.Context) bool {
	return stop.Err() != nil && !m.awaitsSession()
}

// awaitsSession says whether the place is kept for a session that has yet to open.
func (m *member) awaitsSession() bool { return !isClosed(m.lease.whenSettled()) }

// awaitStop returns true when the member is stopping, and false if ctx is done before that.
func (m *member) awaitStop(ctx, stop context.Context) bool {
	select {
	case <-stop.Done():
	case <-ctx.Done():
		return false
	}
	select {
	case <-m.lease.whenSettled():
		return true
	case <-ctx.Done():
		return false
	}
}

// journal has what the server has sent since its last Checkpoint, and the acks that it has yet to
// count. The pool's mutex guards it.
type journal struct {
	receipts []byte
	ackedIDs []uint64
}

func (p *pool) checkpoint(checkpoint *pb.Checkpoint) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if it := p.journal; it != nil {
		it.receipts = checkpoint.Receipt
		it.ackedIDs = slices.Delete(it.ackedIDs, 0, int(min(checkpoint.AckedCount, uint64(len(it.ackedIDs)))))
	}
}

// beginStream holds the mutex throughout, so each answer is either in the Takeover or follows it.
func (p *pool) beginStream(open *pb.Open, partitions []TopicPartition) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.writer.take()
	p.lanes.clear()
	if it := p.journal; it != nil {
		open.Takeover = &pb.Takeover{
			Receipts: slices.Clone(it.receipts),
			AckedIds: slices.Clone(it.ackedIDs),
			HeldIds:  p.appendHeld(nil),
		}
		for _, it := range partitions {
			open.Takeover.Partitions = append(open.Takeover.Partitions, &pb.TopicPartition{Topic: it.Topic, Partition: &it.Partition})
		}
	}
	p.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Open{Open: open}})
}

// lease leaves a stream that is silent, and suspends the pool once the place may be another's.
type lease struct {
	pool *pool

	mutex sync.Mutex
	// Zero until a session has opened with takeover.
	duration  time.Duration
	renewedAt time.Time
	isOpen    bool
	hasLapsed bool
	// It is closed, except while the place is kept for a session that has yet to open.
	settled chan struct{}
	// It cancels the present stream, if there is one.
	leave func()
	// It grows by ticks, so that a pause of this process does not look like a silent server.
	silence time.Duration
	// A stream may be silent for this many leases.
	patience float64
	// For this long, the first patience would have been enough.
	calm      time.Duration
	isHurried bool
}

func (l *lease) beginStream(leave func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.leave, l.silence, l.calm = leave, 0, 0
	// A load balancer may send this stream to the same frozen instance as the last.
	l.isHurried = l.patience > firstPatience && !isClosed(l.settled)
}

func (l *lease) onHeaders() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.isHurried = false
}

// renew takes every event, after the session has.
func (l *lease) renew(event *pb.SubscribeResponse) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.silence = 0
	if opened := event.GetOpened(); opened != nil {
		l.duration, l.isOpen = opened.Lease.AsDuration(), true
		l.settle()
	}
	if l.isOpen {
		l.renewedAt = time.Now()
		if l.hasLapsed {
			l.hasLapsed = false
			l.pool.resume()
		}
	}
}

func (l *lease) endStream(wasSilent bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	// A slow link or a slow Open must get through in the end.
	if !l.isHurried {
		if l.patience *= 2; !wasSilent {
			l.patience = firstPatience
		}
	}
	if l.isOpen && l.duration > 0 && !l.hasLapsed {
		l.settled = make(chan struct{})
	}
	l.leave, l.isOpen = nil, false
}

func (l *lease) tick() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.duration == 0 {
		return
	}
	l.silence += leaseTick
	age := l.silence
	if !l.isOpen {
		// Without a session the server's clock runs, so the next tick must not come too late.
		age = time.Since(l.renewedAt) + leaseTick
	}
	if age >= l.duration && !l.hasLapsed {
		l.hasLapsed = true
		l.pool.suspend()
		l.settle()
		l.pool.log.Warn("the lease has run out, so any running handlers are cancelled")
	}
	if l.calm += leaseTick; l.silence.Seconds() >= firstPatience*l.duration.Seconds() {
		l.calm = 0
	} else if l.calm >= l.duration {
		l.patience = firstPatience
	}
	patience := l.patience
	if l.isHurried {
		patience = hurry
	}
	if l.leave != nil && l.silence.Seconds() >= patience*l.duration.Seconds() {
		l.leave()
	}
}

func (l *lease) whenSettled() <-chan struct{} {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.settled
}

func (l *lease) isLapsed() bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.hasLapsed
}

func (l *lease) settle() {
	if !isClosed(l.settled) {
		close(l.settled)
	}
}

// move leaves the stream once an instance answers on a new connection.
func (s *session) move(ctx context.Context) {
	for !s.client.probe(ctx) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(probesApart):
		}
	}
	s.cancel(errMoved)
}

func (c *Client) probe(ctx context.Context) bool {
	connection, failure := c.dial()
	if failure != nil {
		return false
	}
	defer connection.Close()
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	_, err := pb.NewAccessServiceClient(connection).GetCaller(ctx, &pb.GetCallerRequest{})
	return err == nil
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}
