package topicwire

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "topicwire/v1"
)

const defaultMaxMessageBytes = 1 << 30

// Start is where a new group, or a consumer without one, begins.
type Start int

// The zero Start is the server's default: the earliest record for a group, else the latest.
const (
	Earliest Start = iota + 1
	Latest
)

// Order says which records a failed record holds back.
type Order int

// The zero Order is OrderPartition for one handler or for batches, OrderKey for several handlers of
// single records, and OrderNone in a queue or with a RetryTopic.
const (
	// Later records pass one that has failed.
	OrderNone = Order(pb.Order_ORDER_NONE)
	// The records of one key are handled one after another.
	OrderKey = Order(pb.Order_ORDER_KEY)
	// The records of one partition are handled one call after another.
	OrderPartition = Order(pb.Order_ORDER_PARTITION)
)

// Subscription says what to consume, and how.
type Subscription struct {
	Topics []string
	// A regular expression for a topic's whole name.
	Pattern string
	// Fail unless every named topic exists, and at least one topic matches.
	RequireTopics bool
	// Set exactly one of these four. Broadcast is the prefix of its group. A Groupless consumer reads
	// every partition, and leaves nothing in Kafka.
	Group, Queue, Broadcast string
	Groupless               bool
	// Names this worker in its Group, so that its restart causes no rebalance.
	InstanceID string
	Start      Start
	// How many handlers run at once. The default is 1.
	Concurrency int
	Order       Order
	// The same as OrderKey.
	OnePerKey bool

	MaxAttempts     int
	DeadLetterTopic string
	Backoff         []time.Duration
	RetryTopic      string
	// The circuit breaker keeps an outage, in which most records fail, from using up their attempts.
	DisableCircuitBreaker bool

	Transactional bool
	Filter        *pb.RecordFilter
	Decode        bool
	// Return once every record that is in the log now is handled.
	StopAtEnd bool
	// A handler that takes longer is cancelled, and has failed. If it has not returned 10 seconds
	// later, or after as long again if that is less, its place goes to another. The default is an hour.
	MaxProcessingTime time.Duration
	// For a handler of batches. The defaults are 100 records and one second.
	BatchSize int
	BatchWait time.Duration

	// The callbacks run one after another, in the order of their events.
	//
	// OnAssigned runs before the first record of these partitions, and may return the offsets to begin
	// at. If it fails, they wait, and it is called again.
	OnAssigned func(context.Context, []Assignment) (map[TopicPartition]int64, error)
	// OnRevoked runs after the last handler of these partitions, and before they move. If they are
	// lost, another consumer may have them already.
	OnRevoked func(ctx context.Context, partitions []TopicPartition, lost bool) error
	// OnTopics is given all the topics that match, whenever they change.
	OnTopics func([]string)
	OnNotice func(Notice)

	// Every other field of the protocol, such as Window and DrainTimeout.
	Open *pb.Open
}

func (s *Subscription) fillDefaults() error {
	s.Concurrency = cmp.Or(s.Concurrency, 1)
	s.MaxProcessingTime = cmp.Or(s.MaxProcessingTime, time.Hour)
	s.BatchSize = cmp.Or(s.BatchSize, 100)
	s.BatchWait = cmp.Or(s.BatchWait, time.Second)
	if s.Concurrency < 0 || s.BatchSize < 0 || s.MaxProcessingTime < 0 {
		return errors.New("topicwire: Concurrency, BatchSize and MaxProcessingTime cannot be negative")
	}
	all := s.Group + s.Queue + s.Broadcast
	if (all == "") != s.Groupless || all != cmp.Or(s.Group, s.Queue, s.Broadcast) {
		return errors.New("topicwire: set exactly one of Group, Queue, Broadcast and Groupless")
	}
	if s.InstanceID != "" && s.Group == "" {
		return errors.New("topicwire: InstanceID needs a Group")
	}
	return nil
}

func (s *Subscription) message(isBatched bool) *pb.Open {
	capacity := uint32(s.Concurrency * s.BatchSize)
	open := &pb.Open{
		Topics:  &pb.TopicFilter{Names: s.Topics, Pattern: s.Pattern},
		AckMode: pb.AckMode_ACK_MODE_MANUAL,
		Window: &pb.Window{
			MaxMessageBytes: defaultMaxMessageBytes,
			Concurrency:     uint32(s.Concurrency),
		},
		Order:         pb.Order(s.Order),
		OnePerKey:     s.OnePerKey,
		Transactional: s.Transactional,
		Filter:        proto.CloneOf(s.Filter),
		Decode:        s.Decode,
		RequireTopics: s.RequireTopics,
	}
	switch {
	case s.Group != "":
		open.Membership = &pb.Open_Group{Group: &pb.GroupMembership{Id: s.Group, InstanceId: s.InstanceID}}
	case s.Queue != "":
		open.Membership = &pb.Open_Queue{Queue: &pb.Queue{Id: s.Queue}}
		// What it cannot begin now is left to other workers.
		open.Window.MaxRecords = capacity
	case s.Broadcast != "":
		open.Membership = &pb.Open_Broadcast{Broadcast: &pb.Broadcast{Prefix: s.Broadcast}}
	}
	open.Start = s.Start.position()
	if s.StopAtEnd {
		open.End = &pb.End{Position: Latest.position()}
	}
	retry := &pb.RetryPolicy{
		MaxAttempts:     uint32(s.MaxAttempts),
		DeadLetterTopic: s.DeadLetterTopic,
		RetryTopic:      s.RetryTopic,
	}
	for _, step := range s.Backoff {
		retry.Backoff = append(retry.Backoff, durationpb.New(step))
	}
	if proto.Size(retry) > 0 {
		open.Retry = retry
	}
	proto.Merge(open, s.Open)
	open.Packed, open.ReportReadiness, open.ReportPositions = true, true, true
	open.ConfirmRebalances = s.OnAssigned != nil || s.OnRevoked != nil
	if window := open.Window; window.Auto || window.MaxRecords == 0 {
		window.Auto, window.MinRecords = true, cmp.Or(window.MinRecords, 2*capacity)
	}
	if open.AckMode == pb.AckMode_ACK_MODE_AUTO {
		return open
	}
	if open.GetGroup() != nil && len(open.Partitions) == 0 {
		open.Takeover = &pb.Takeover{}
	}
	if open.Order == pb.Order_ORDER_UNSPECIFIED && !open.OnePerKey {
		open.Order = s.defaultOrder(open, isBatched)
	}
	if !s.DisableCircuitBreaker {
		open.Retry = cmp.Or(open.Retry, &pb.RetryPolicy{})
		open.Retry.CircuitBreaker = true
	}
	return open
}

func (s *Subscription) defaultOrder(open *pb.Open, isBatched bool) pb.Order {
	switch {
	case open.GetQueue() != nil || open.Retry.GetRetryTopic() != "":
		return pb.Order_ORDER_UNSPECIFIED
	case isBatched || s.Concurrency == 1:
		return pb.Order_ORDER_PARTITION
	}
	return pb.Order_ORDER_KEY
}

func (s Start) position() *pb.Position {
	switch s {
	case Earliest:
		return &pb.Position{At: &pb.Position_Earliest{Earliest: true}}
	case Latest:
		return &pb.Position{At: &pb.Position_Latest{Latest: true}}
	}
	return nil
}
