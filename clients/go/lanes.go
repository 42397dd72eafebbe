package topicwire

import (
	"maps"
	"slices"
	"time"

	pb "topicwire/v1"
)

// source is what the records of one Batch event share.
type source struct {
	partition  TopicPartition
	lane       *lane
	round      uint64
	isIsolated bool
	// When they stop waiting for a batch to fill.
	due time.Time
}

type deliveryKey struct {
	*source
	id uint64
}

type delivery struct {
	deliveryKey
	packed []byte
}

// lane holds records in the order in which handlers get them.
type lane struct {
	waiting []delivery
	// The server has taken back the records of all lower rounds.
	round uint64
	// Records up to this id do not wait for a batch to fill.
	urgentThrough uint64
	isBusy        bool
}

// lanes holds the records that no handler has begun, and chooses the next ones. Under partition
// order each partition has a lane, and otherwise all share one, apart from the records that
// overtake. The pool's mutex guards it.
type lanes struct {
	isOrdered bool
	batchSize int
	batchWait time.Duration

	all map[TopicPartition]*lane
	// The lanes that have records and are not busy, in the order in which they became so.
	free []*lane
}

// add takes the batch's records, which all have the source `from`, and fills that in.
func (l *lanes) add(batch *pb.Batch, from *source, deliveries []delivery) {
	origin := TopicPartition{batch.Topic, batch.GetPartition()}
	lane := l.laneOf(origin, batch.Overtakes)
	wasEmpty := len(lane.waiting) == 0
	if l.isOrdered && batch.Round < lane.round {
		return
	} else if l.isOrdered && batch.Round > lane.round {
		lane.round, lane.waiting = batch.Round, nil
	}
	*from = source{origin, lane, batch.Round, batch.Isolated, time.Now().Add(l.batchWait)}
	if len(lane.waiting) == 0 {
		lane.waiting = deliveries
	} else {
		lane.waiting = append(lane.waiting, deliveries...)
	}
	if len(lane.waiting) == 0 {
		l.unlistEmpty()
		return
	}
	if batch.Urgent || batch.Isolated {
		lane.urgentThrough = lane.waiting[len(lane.waiting)-1].id
	}
	if wasEmpty && batch.Overtakes {
		l.free = slices.Insert(l.free, 0, lane)
	} else if wasEmpty && !lane.isBusy {
		l.free = append(l.free, lane)
	}
}

func (l *lanes) laneOf(key TopicPartition, overtakes bool) *lane {
	if overtakes {
		key = TopicPartition{Partition: -1}
	} else if !l.isOrdered {
		key = TopicPartition{}
	}
	if l.all[key] == nil {
		l.all[key] = &lane{}
	}
	return l.all[key]
}

func (l *lanes) hasFree() bool { return len(l.free) > 0 }

// delay says how long the free lanes' records still wait for a batch to fill. There must be some.
func (l *lanes) delay() time.Duration {
	count, due := 0, l.free[0].waiting[0].due
	for _, lane := range l.free {
		first := lane.waiting[0]
		if count += len(lane.waiting); count >= l.batchSize || first.id <= lane.urgentThrough {
			return 0
		} else if first.due.Before(due) {
			due = first.due
		}
	}
	return time.Until(due)
}

// take returns the records for one call, or nil if none is ready. The caller owes them a finish.
func (l *lanes) take() (taken []delivery) {
	if !l.hasFree() || l.delay() > 0 {
		return nil
	}
	first := l.free[0].waiting[0].source
	fits := func(it delivery) bool { return it.source == first || !it.isIsolated && !first.isIsolated }
	for l.hasFree() && len(taken) < l.batchSize {
		lane, count := l.free[0], 0
		for count < min(len(lane.waiting), l.batchSize-len(taken)) && fits(lane.waiting[count]) {
			count++
		}
		if count == 0 {
			break
		} else if taken == nil {
			taken = lane.waiting[:count:count]
		} else {
			taken = append(taken, lane.waiting[:count]...)
		}
		if lane.waiting = lane.waiting[count:]; len(lane.waiting) == 0 {
			// An empty slice would keep a quiet partition's last records in memory.
			lane.waiting = nil
		}
		if lane.isBusy = l.isOrdered; lane.isBusy || lane.waiting == nil {
			l.free = l.free[1:]
		}
	}
	return taken
}

// finish frees the lanes of a call. Unless it was acked, the server takes back the rest of its rounds.
func (l *lanes) finish(deliveries []delivery, isAcked bool) {
	for _, it := range deliveries {
		lane := it.lane
		if !lane.isBusy {
			continue
		}
		lane.isBusy = false
		if !isAcked && lane.round == it.round {
			lane.round, lane.waiting = it.round+1, nil
		}
		if len(lane.waiting) > 0 {
			l.free = append(l.free, lane)
		}
	}
}

// remove takes out the waiting records that match, and returns their ids.
func (l *lanes) remove(matches func(delivery) bool) (ids []uint64) {
	for _, lane := range l.all {
		lane.waiting = slices.DeleteFunc(lane.waiting, func(it delivery) bool {
			if !matches(it) {
				return false
			}
			ids = append(ids, it.id)
			return true
		})
	}
	l.unlistEmpty()
	return ids
}

// forget drops a partition's empty lane, since its rounds begin anew if it is assigned again.
func (l *lanes) forget(key TopicPartition) { delete(l.all, key) }

// clear drops the waiting records, and the idle lanes, whose rounds may count a lost nack.
func (l *lanes) clear() {
	l.free = nil
	maps.DeleteFunc(l.all, func(_ TopicPartition, it *lane) bool { return !it.isBusy })
	for _, lane := range l.all {
		lane.waiting = nil
	}
}

func (l *lanes) ids() (ids []uint64) {
	for _, lane := range l.all {
		ids = appendIDs(ids, lane.waiting)
	}
	return ids
}

func (l *lanes) unlistEmpty() {
	l.free = slices.DeleteFunc(l.free, func(it *lane) bool { return len(it.waiting) == 0 })
}

func appendIDs(ids []uint64, deliveries []delivery) []uint64 {
	for _, it := range deliveries {
		ids = append(ids, it.id)
	}
	return ids
}
