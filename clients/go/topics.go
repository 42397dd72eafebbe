package topicwire

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"math/rand/v2"
	"time"

	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

// TopicEventKind says what has become of a topic.
type TopicEventKind string

// A watch yields each topic as TopicExisting, then TopicsSynced without a topic, and then the changes.
const (
	TopicExisting TopicEventKind = "existing"
	TopicsSynced  TopicEventKind = "synced"
	TopicCreated  TopicEventKind = "created"
	TopicChanged  TopicEventKind = "changed"
	TopicDeleted  TopicEventKind = "deleted"
)

// TopicEvent is one event of WatchTopics.
type TopicEvent struct {
	Kind  TopicEventKind
	Topic *pb.Topic
}

// WatchTopics follows the topics whose whole name matches the regular expression, or all if that is
// empty, until ctx is done. After a reconnect it yields what has changed meanwhile. An error is the
// last thing that it yields.
func (c *Client) WatchTopics(ctx context.Context, pattern string) iter.Seq2[TopicEvent, error] {
	return func(yield func(TopicEvent, error) bool) {
		request := &pb.WatchTopicsRequest{}
		if pattern != "" {
			request.Topics = &pb.TopicFilter{Pattern: pattern}
		}
		known := knownTopics{topics: map[string]*pb.Topic{}}
		giveUpAt, hasOpened, delay := time.Now().Add(c.connectTimeout()), false, firstDelay
		for {
			known.unlisted = maps.Clone(known.topics)
			failure := c.streamTopics(ctx, request, func(response *pb.WatchTopicsResponse) bool {
				hasOpened, delay = true, firstDelay
				if stale := response.GetStale(); stale != nil {
					c.logger().Warn("a notice", "reason", stale.Reason, "message", stale.Message)
				}
				for _, event := range known.apply(response) {
					if !yield(event, nil) {
						return false
					}
				}
				return true
			})
			if failure == nil || ctx.Err() != nil {
				return
			}
			if !hasOpened && failure.Reason == "" && time.Now().After(giveUpAt) || !c.mayRetry(failure, hasOpened) {
				yield(TopicEvent{}, failure)
				return
			}
			c.logger().Warn("the watch of topics has ended, and begins again", "error", failure)
			select {
			case <-ctx.Done():
				return
			case <-time.After(delay/2 + rand.N(delay/2)):
				delay = min(2*delay, longestDelay)
			}
		}
	}
}

// streamTopics returns nil once receive has returned false.
func (c *Client) streamTopics(ctx context.Context, request *pb.WatchTopicsRequest, receive func(*pb.WatchTopicsResponse) bool) *Error {
	connection, failure := c.dial()
	if failure != nil {
		return failure
	}
	defer connection.Close()
	stream, err := pb.NewTopicServiceClient(connection).WatchTopics(ctx, request)
	if err != nil {
		return c.convert(err, nil)
	}
	for {
		if response, err := stream.Recv(); err != nil {
			return c.convert(err, stream.Trailer())
		} else if !receive(response) {
			return nil
		}
	}
}

// knownTopics turns the list with which each stream begins into the changes since the last stream.
type knownTopics struct {
	topics map[string]*pb.Topic
	// The topics that the present stream has yet to list.
	unlisted  map[string]*pb.Topic
	hasSynced bool
}

func (k *knownTopics) apply(response *pb.WatchTopicsResponse) (events []TopicEvent) {
	remove := func(topic *pb.Topic) {
		delete(k.topics, topic.Name)
		events = append(events, TopicEvent{TopicDeleted, topic})
	}
	if topic := cmp.Or(response.GetExisting(), response.GetCreated(), response.GetChanged()); topic != nil {
		old, kind := k.topics[topic.Name], TopicExisting
		if old != nil && old.Id != topic.Id {
			remove(old)
		}
		if k.topics[topic.Name] != nil {
			kind = TopicChanged
		} else if k.hasSynced {
			kind = TopicCreated
		}
		k.topics[topic.Name] = proto.CloneOf(topic)
		delete(k.unlisted, topic.Name)
		if !proto.Equal(old, topic) {
			events = append(events, TopicEvent{kind, topic})
		}
	} else if topic := response.GetDeleted(); topic != nil {
		remove(topic)
	} else if response.GetSynced() != nil {
		for _, topic := range k.unlisted {
			remove(topic)
		}
		if k.unlisted = nil; !k.hasSynced {
			k.hasSynced = true
			events = append(events, TopicEvent{Kind: TopicsSynced})
		}
	}
	return events
}
