package topicwire

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

const (
	defaultAckTimeout    = 5 * time.Minute
	handlerGrace         = 10 * time.Second
	longestWatchInterval = 500 * time.Millisecond
)

// work is what the sessions of one consumer share.
type work struct {
	subscription *Subscription
	// Each session keeps a broadcast's offsets here, for the next.
	open      *pb.Open
	handle    handler
	isBatched bool
	throttle  *throttle
}

// session is one Subscribe stream, from Open to its end.
type session struct {
	*work
	client  *Client
	pool    *pool
	opened  chan struct{}
	offsets map[partition]*pb.PartitionOffset
	// Whether the stream ended after Close was sent.
	wasClosed bool
}

func (c *Client) newSession(ctx context.Context, work *work) *session {
	s := &session{work: work, client: c, opened: make(chan struct{}), offsets: map[partition]*pb.PartitionOffset{}}
	s.remember(work.open.StartOffsets)
	s.pool = newPool(context.WithoutCancel(ctx), work, c.logger())
	return s
}

func (s *session) isOpen() bool {
	select {
	case <-s.opened:
		return true
	default:
		return false
	}
}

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
	defer s.pool.stop(handlerGrace)
	ctx, cancel := context.WithCancel(context.WithoutCancel(stop))
	defer cancel()

	writer := s.pool.writer
	writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Open{Open: proto.CloneOf(s.open)}})
	var isClosing atomic.Bool
	defer context.AfterFunc(stop, func() {
		if s.isOpen() {
			isClosing.Store(true)
			writer.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Close{Close: &pb.Close{}}})
		} else {
			cancel()
		}
	})()
	stream, err := pb.NewConsumerServiceClient(connection).Subscribe(ctx)
	if err != nil {
		return s.client.convert(err, nil)
	}
	timeout := cmp.Or(s.open.Window.GetAckTimeout().AsDuration(), defaultAckTimeout)
	helpers.Go(func() { writer.run(ctx, stream) })
	helpers.Go(func() { repeat(ctx, timeout/3, s.pool.extend) })
	helpers.Go(func() { repeat(ctx, min(longestWatchInterval, s.subscription.MaxProcessingTime/4), s.pool.watch) })
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			s.wasClosed = isClosing.Load()
			return s.client.convert(err, stream.Trailer())
		} else if opened := response.GetOpened(); opened != nil && !slices.Contains(opened.Features, "order") {
			const fault = "the server is older than this library, and cannot keep order; upgrade the server first"
			return &Error{codes.FailedPrecondition, "", s.client.address() + ": " + fault}
		}
		s.onEvent(response)
	}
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
	log := s.pool.log
	switch event := response.Event.(type) {
	case *pb.SubscribeResponse_Batch:
		s.pool.add(event.Batch)
	case *pb.SubscribeResponse_Opened:
		close(s.opened)
		log.Info("opened a session", "id", event.Opened.SessionId)
	case *pb.SubscribeResponse_Revoking:
		s.pool.release(event.Revoking.Partitions, false)
	case *pb.SubscribeResponse_Revoked:
		s.pool.release(event.Revoked.Partitions, true)
	case *pb.SubscribeResponse_Notice:
		problem, level := event.Notice.Problem, slog.LevelWarn
		if problem.GetReason() == "CIRCUIT_CLOSED" {
			level = slog.LevelInfo
		}
		log.Log(s.pool.ctx, level, "a notice", "reason", problem.GetReason(), "message", problem.GetMessage())
	case *pb.SubscribeResponse_Reply:
		if problem := event.Reply.Problem; problem != nil {
			log.Error("a command was refused", "reason", problem.Reason, "message", problem.Message)
		}
	case *pb.SubscribeResponse_Assigned, *pb.SubscribeResponse_Committed, *pb.SubscribeResponse_TopicsMatched:
		if s.open.GetBroadcast() != nil {
			s.trackOffsets(response)
		}
	}
}

func (s *session) trackOffsets(response *pb.SubscribeResponse) {
	removed := response.GetTopicsMatched().GetRemoved()
	maps.DeleteFunc(s.offsets, func(it partition, _ *pb.PartitionOffset) bool { return slices.Contains(removed, it.topic) })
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
		key := partition{it.Topic, it.GetPartition()}
		it.TopicId = cmp.Or(it.TopicId, s.offsets[key].GetTopicId())
		s.offsets[key] = it
	}
}
