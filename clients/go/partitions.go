package topicwire

import (
	"cmp"
	"maps"
	"slices"

	pb "topicwire/v1"
)

// TopicPartition names a partition.
type TopicPartition struct {
	Topic     string
	Partition int32
}

// Assignment is a partition that a consumer has just been given.
type Assignment struct {
	TopicPartition
	// Where it begins, unless OnAssigned returns another offset.
	Offset int64
	// It changes when a topic is deleted and created again, which makes stored offsets wrong.
	TopicID string
}

// Notice tells of something that the session survives.
type Notice struct {
	// A word such as RECORDS_EXPIRED.
	Reason  string
	Message string
	// These are empty or nil unless the notice is about them.
	Topic     string
	Partition *int32
	Offset    *int64
}

type partitionSet map[TopicPartition]bool

func setOf(partitions []*pb.TopicPartition) partitionSet {
	set := partitionSet{}
	for _, it := range partitions {
		set[TopicPartition{it.Topic, it.GetPartition()}] = true
	}
	return set
}

func (s partitionSet) sorted() []TopicPartition {
	return slices.SortedFunc(maps.Keys(s), func(a, b TopicPartition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
}
