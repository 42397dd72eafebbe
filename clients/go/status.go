package topicwire

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"

	pb "topicwire/v1"
)

const catchUpID = "catch_up"

// consumerStatus is what a consumer knows of itself through all of its sessions, and what its user
// has asked of it.
type consumerStatus struct {
	log       *slog.Logger
	callbacks *callbacks
	isPaused  atomic.Bool

	mutex sync.Mutex
	// Those of the present member.
	pool  *pool
	lease *lease

	isOpen, isReady bool
	lastError       error
	partitions      partitionSet
	// The topics of the present session, whose events say only what has changed.
	matched map[string]bool
	// It is sorted, and nil until a session has said which match.
	topics []string
	// It is set while a CatchUp waits.
	awaited *awaitedReply
}

type awaitedReply struct {
	done chan struct{}
	// It stays nil if the stream ends first.
	reply *pb.Reply
}

func newStatus(ctx context.Context, subscription *Subscription, log *slog.Logger) *consumerStatus {
	s := &consumerStatus{log: log, partitions: partitionSet{}}
	s.callbacks = newCallbacks(ctx, subscription, s)
	return s
}

func (s *consumerStatus) attach(pool *pool, lease *lease) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.pool, s.lease = pool, lease
}

func (s *consumerStatus) note(err error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.lastError = err
}

func (s *consumerStatus) listPartitions() []TopicPartition {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.partitions.sorted()
}

func (s *consumerStatus) confirm(confirm *pb.Confirm) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Confirm{Confirm: confirm}})
}

func (s *consumerStatus) setPaused(isPaused bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.isPaused.Swap(isPaused) != isPaused && s.pool != nil {
		s.sendPause()
		s.pool.wake()
	}
}

// catchUp returns false if it must be tried again. Callers share one command, but one that waits
// before a caller's first try may have ends from before that.
func (s *consumerStatus) catchUp(ctx context.Context, isFirst bool) (bool, error) {
	s.mutex.Lock()
	isStale := isFirst && s.awaited != nil
	if s.awaited == nil && s.isOpen {
		s.awaited = &awaitedReply{done: make(chan struct{})}
		command := &pb.SubscribeRequest_CatchUp{CatchUp: &pb.CatchUp{UntilSettled: true}}
		s.send(&pb.SubscribeRequest{CommandId: catchUpID, Command: command})
	}
	awaited := s.awaited
	s.mutex.Unlock()
	if awaited == nil {
		return false, nil
	}
	select {
	case <-ctx.Done():
		return false, context.Cause(ctx)
	case <-awaited.done:
	}
	problem := awaited.reply.GetProblem()
	if problem.GetReason() == "INVALID_ARGUMENT" {
		return false, &Error{codes.InvalidArgument, problem.Reason, problem.Message}
	}
	return awaited.reply != nil && problem == nil && !isStale, nil
}

func (s *consumerStatus) onEvent(response *pb.SubscribeResponse) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	switch event := response.Event.(type) {
	case *pb.SubscribeResponse_Opened:
		s.isOpen, s.matched = true, map[string]bool{}
		if s.isPaused.Load() {
			s.sendPause()
		}
	case *pb.SubscribeResponse_Readiness:
		s.isReady = event.Readiness.Ready
		if problem := event.Readiness.Problem; problem != nil {
			s.lastError = &Error{codes.Unavailable, problem.Reason, problem.Message}
		} else if s.isReady {
			s.lastError = nil
		}
	case *pb.SubscribeResponse_TopicsMatched:
		s.onTopics(event.TopicsMatched)
	case *pb.SubscribeResponse_Assigned:
		s.onAssigned(event.Assigned)
	case *pb.SubscribeResponse_Drained:
		s.revoke(setOf(event.Drained.Partitions), event.Drained.ConfirmId)
	case *pb.SubscribeResponse_Revoked:
		s.revoke(setOf(event.Revoked.Partitions), 0)
	case *pb.SubscribeResponse_Notice:
		it, level := event.Notice, slog.LevelWarn
		notice := Notice{it.Problem.GetReason(), it.Problem.GetMessage(), it.Topic, it.Partition, it.Offset}
		if notice.Reason == "CIRCUIT_CLOSED" {
			level = slog.LevelInfo
		}
		s.log.Log(s.pool.ctx, level, "a notice", "reason", notice.Reason, "message", notice.Message)
		s.callbacks.onNotice(notice)
	case *pb.SubscribeResponse_Reply:
		if event.Reply.CommandId == catchUpID {
			s.answer(event.Reply)
		} else if problem := event.Reply.Problem; problem != nil {
			s.log.Error("a command was refused", "reason", problem.Reason, "message", problem.Message)
		}
	}
}

func (s *consumerStatus) endStream() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.isOpen, s.isReady = false, false
	s.answer(nil)
	s.callbacks.endDrains()
}

func (s *consumerStatus) losePartitions() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if len(s.partitions) > 0 {
		s.revoke(maps.Clone(s.partitions), 0)
	}
}

// onTopics and the methods below it need the mutex.
func (s *consumerStatus) onTopics(change *pb.TopicsMatched) {
	for _, name := range change.Removed {
		delete(s.matched, name)
	}
	for _, name := range change.Added {
		s.matched[name] = true
	}
	if topics := slices.Sorted(maps.Keys(s.matched)); s.topics == nil || !slices.Equal(topics, s.topics) {
		s.topics = append([]string{}, topics...)
		s.callbacks.onTopics(topics)
	}
}

func (s *consumerStatus) onAssigned(event *pb.Assigned) {
	var assigned []Assignment
	for _, it := range event.Partitions {
		// A retry topic is not among the matched ones, and is the server's affair.
		if partition := (TopicPartition{it.Topic, it.GetPartition()}); s.matched[it.Topic] {
			s.partitions[partition] = true
			assigned = append(assigned, Assignment{partition, it.GetOffset(), it.TopicId})
		}
	}
	s.callbacks.onAssigned(assigned, event.ConfirmId)
}

func (s *consumerStatus) revoke(partitions partitionSet, confirmID uint64) {
	for it := range partitions {
		delete(s.partitions, it)
	}
	s.callbacks.onRevoked(partitions, confirmID, s.pool)
}

func (s *consumerStatus) answer(reply *pb.Reply) {
	if s.awaited != nil {
		s.awaited.reply = reply
		close(s.awaited.done)
		s.awaited = nil
	}
}

func (s *consumerStatus) sendPause() {
	if s.isPaused.Load() {
		s.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Pause{Pause: &pb.Pause{All: true}}})
	} else {
		s.send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Resume{Resume: &pb.Resume{All: true}}})
	}
}

func (s *consumerStatus) send(request *pb.SubscribeRequest) {
	if s.isOpen {
		s.pool.writer.send(request)
	}
}
