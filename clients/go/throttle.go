package topicwire

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

const (
	logBurst    = 5
	logInterval = 10 * time.Second
)

// throttle logs what befalls a consumer's calls, each message at a limited rate, so that an outage
// does not flood the log.
type throttle struct {
	logger *slog.Logger

	mutex   sync.Mutex
	budgets map[string]budget
}

type budget struct {
	// When a whole burst is allowed again. Each line puts that off by logInterval.
	fullAt  time.Time
	leftOut int
}

func (t *throttle) log(level slog.Level, message string, deliveries []delivery, more ...any) {
	leftOut, isAllowed := t.admit(message)
	if !isAllowed {
		return
	} else if leftOut > 0 {
		more = append(more, "similar lines left out", leftOut)
	}
	t.logger.Log(context.Background(), level, message, append(whereIs(deliveries), more...)...)
}

func (t *throttle) admit(message string) (leftOut int, isAllowed bool) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	now, before := time.Now(), t.budgets[message]
	debt := max(before.fullAt.Sub(now), 0)
	if debt > (logBurst-1)*logInterval {
		t.budgets[message] = budget{before.fullAt, before.leftOut + 1}
		return 0, false
	}
	t.budgets[message] = budget{fullAt: now.Add(debt + logInterval)}
	return before.leftOut, true
}

// whereIs gives the log's attributes for the first of the records.
func whereIs(deliveries []delivery) []any {
	first := deliveries[0].record()
	return []any{"topic", first.Topic, "partition", first.Partition, "offset", first.Offset}
}
