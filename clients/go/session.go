package topicwire

import (
	"cmp"
	"context"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

const (
	defaultAckTimeout = 5 * time.Minute
	handlerGrace      = 10 * time.Second
)

// session is one Subscribe stream, from Open to its end.
type session struct {
	client *Client
	// It keeps a broadcast's offsets here, for the next session.
	open    *pb.Open
	pool    *pool
	opened  chan struct{}
	offsets map[partition]*pb.PartitionOffset
}

func (c *Client) newSession(ctx context.Context, subscription *Subscription, open *pb.Open, handle handler) *session {
	s := &session{client: c, open: open, opened: make(chan struct{}), offsets: map[partition]*pb.PartitionOffset{}}
	s.remember(open.StartOffsets)
	s.pool = &pool{
		ctx:            context.WithoutCancel(ctx),
		subscription:   subscription,
		hasDeadLetters: open.Retry.GetDeadLetterTopic() != "",
		handle:         handle,
		writer:         &writer{hasWork: make(chan struct{}, 1)},
		log:            c.logger(),
		runners:        map[*runner]bool{},
	}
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
	defer context.AfterFunc(stop, func() {
		if s.isOpen() {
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
	helpers.Go(func() { s.extend(ctx, min(timeout, s.pool.subscription.MaxProcessingTime)/3) })
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return s.client.convert(err, stream.Trailer())
		}
		s.onEvent(response)
	}
}

func (s *session) extend(ctx context.Context, interval time.Duration) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
			s.pool.extend(interval)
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
		log.Warn("a notice", "reason", event.Notice.Problem.GetReason(), "message", event.Notice.Problem.GetMessage())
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
