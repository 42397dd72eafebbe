package topicwire

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

const (
	defaultAckTimeout    = 5 * time.Minute
	handlerGrace         = 10 * time.Second
	longestWatchInterval = 500 * time.Millisecond
)

// Why the library has cancelled a stream.
var (
	errSilent = errors.New("it does not answer")
	errMoved  = errors.New("it is stopping")
)

// work is what the sessions of one consumer share.
type work struct {
	subscription *Subscription
	// Without a group's commits to go on from, each session keeps offsets here for the next.
	open      *pb.Open
	handle    handler
	isBatched bool
	throttle  *throttle
	status    *consumerStatus
}

// session is one Subscribe stream, from Open to its end.
type session struct {
	*work
	*member
	client    *Client
	opened    chan struct{}
	offsets   map[TopicPartition]*pb.PartitionOffset
	cancel    context.CancelCauseFunc
	isClosing atomic.Bool
	// Whether it has opened with a lease.
	hasLease bool
	// Whether the stream ended after Close was sent.
	wasClosed bool
	// Whether it was left for another instance.
	hasMoved bool
}

func (c *Client) newSession(work *work, member *member) *session {
	s := &session{work: work, member: member, client: c, opened: make(chan struct{}), offsets: map[TopicPartition]*pb.PartitionOffset{}}
	s.remember(work.open.StartOffsets)
	return s
}

func (s *session) isOpen() bool { return isClosed(s.opened) }

// run closes the session once stop is done, and returns when the stream has ended.
func (s *session) run(stop context.Context) *Error {
	// A connection of its own has no backoff left from earlier attempts.
	connection, failure := s.client.dial()
	if failure != nil {
		return failure
	}
	defer connection.Close()
	var helpers sync.WaitGroup
	defer helpers.Wait()
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(stop))
	s.cancel = cancel
	s.pool.beginStream(proto.CloneOf(s.open), s.status.listPartitions())
	s.lease.beginStream(func() { cancel(errSilent) })
	defer func() {
		cancel(nil)
		s.status.endStream()
		s.pool.dropWaiting()
		s.lease.endStream(context.Cause(ctx) == errSilent)
	}()

	helpers.Go(func() {
		if s.awaitStop(ctx, stop) {
			s.close(ctx)
		}
	})
	stream, err := pb.NewConsumerServiceClient(connection).Subscribe(ctx, grpc.ForceCodecV2(newEventCodec()))
	if err != nil {
		return s.explain(ctx, err, nil)
	}
	timeout := cmp.Or(s.open.Window.GetAckTimeout().AsDuration(), defaultAckTimeout)
	helpers.Go(func() { s.pool.writer.run(ctx, stream) })
	helpers.Go(func() { repeat(ctx, timeout/3, s.pool.extend) })
	// If no headers come, Recv says why.
	if headers, _ := stream.Header(); headers != nil {
		s.lease.onHeaders()
	}
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			s.wasClosed = s.isClosing.Load()
			return s.explain(ctx, err, stream.Trailer())
		} else if opened := response.GetOpened(); opened != nil && !slices.Contains(opened.Features, "readiness") {
			const fault = "the server is older than this library; upgrade the server first"
			return &Error{codes.FailedPrecondition, "", s.client.address() + ": " + fault}
		} else if batch := response.GetBatch(); batch != nil && !isIntact(batch.Packed) {
			return &Error{codes.DataLoss, "", "a batch was damaged on its way here"}
		} else if response.GetMove() != nil {
			helpers.Go(func() { s.move(ctx) })
		}
		s.onEvent(response)
		s.lease.renew(response)
		s.status.onEvent(response)
	}
}

// close begins a graceful stop.
func (s *session) close(ctx context.Context) {
	if !s.isOpen() {
		s.cancel(nil)
	} else if ctx.Err() == nil {
		s.isClosing.Store(true)
		s.pool.writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Close{Close: &pb.Close{}}})
	}
}

func (s *session) explain(ctx context.Context, err error, trailer metadata.MD) *Error {
	failure, cause := s.client.convert(err, trailer), context.Cause(ctx)
	if failure.Reason != "" || cause != errSilent && cause != errMoved {
		return failure
	}
	s.hasMoved = cause == errMoved
	return &Error{codes.Unavailable, "", s.client.address() + ": " + cause.Error()}
}

func repeat(ctx context.Context, interval time.Duration, action func()) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(max(interval, time.Millisecond)):
			action()
		}
	}
}

func (s *session) onEvent(response *pb.SubscribeResponse) {
	switch event := response.Event.(type) {
	case *pb.SubscribeResponse_Batch:
		s.pool.add(event.Batch)
	case *pb.SubscribeResponse_Checkpoint:
		s.pool.checkpoint(event.Checkpoint)
	case *pb.SubscribeResponse_Opened:
		s.hasLease = event.Opened.Lease.AsDuration() > 0
		close(s.opened)
		s.pool.log.Info("opened a session", "id", event.Opened.SessionId)
	case *pb.SubscribeResponse_Revoking:
		s.pool.release(event.Revoking.Partitions, false)
	case *pb.SubscribeResponse_Drained:
		s.pool.release(event.Drained.Partitions, true)
	case *pb.SubscribeResponse_Revoked:
		s.pool.release(event.Revoked.Partitions, true)
	case *pb.SubscribeResponse_Assigned, *pb.SubscribeResponse_Committed, *pb.SubscribeResponse_TopicsMatched:
		if s.open.GetBroadcast() != nil || s.open.Membership == nil {
			s.trackOffsets(response)
		}
	}
}

func (s *session) trackOffsets(response *pb.SubscribeResponse) {
	removed := response.GetTopicsMatched().GetRemoved()
	maps.DeleteFunc(s.offsets, func(it TopicPartition, _ *pb.PartitionOffset) bool { return slices.Contains(removed, it.Topic) })
	s.remember(response.GetAssigned().GetPartitions())
	s.remember(response.GetCommitted().GetOffsets())
	if response.GetAssigned() != nil {
		// A partition that is not listed was created meanwhile.
		s.open.Start, s.open.Last = Earliest.position(), 0
	}
	s.open.StartOffsets = slices.Collect(maps.Values(s.offsets))
}

func (s *session) remember(offsets []*pb.PartitionOffset) {
	for _, it := range offsets {
		key := TopicPartition{it.Topic, it.GetPartition()}
		it.TopicId = cmp.Or(it.TopicId, s.offsets[key].GetTopicId())
		s.offsets[key] = it
	}
}
