package topicwire

import (
	"fmt"
	"log/slog"
	"time"
)

const slowCall = 30 * time.Second

// watch looks after the calls that take long. The member calls it at least once a second.
func (p *pool) watch() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	now, limit := time.Now(), p.subscription.MaxProcessingTime
	var slow []*runner
	for runner := range p.runners {
		switch {
		case runner.began.IsZero():
			continue
		case runner.giveUpAt.IsZero() && now.Sub(runner.began) >= limit:
			p.throttle.log(slog.LevelWarn, "cancelling a handler that takes too long", runner.deliveries)
			runner.giveUpAt = now.Add(min(handlerGrace, limit))
			runner.cancel(ErrOverdue)
		case !runner.giveUpAt.IsZero() && !now.Before(runner.giveUpAt):
			p.giveUp(runner)
			continue
		}
		if now.Sub(runner.began) >= slowCall {
			slow = append(slow, runner)
		}
	}
	p.warnOf(slow, now)
}

// giveUp answers for a handler that ignores its context. Nothing can end its goroutine.
func (p *pool) giveUp(runner *runner) {
	p.throttle.log(slog.LevelError, "a handler is given up, since it ignores its cancellation", runner.deliveries)
	p.answer(runner, failed(ErrOverdue.Error()))
	p.retire(runner)
	p.dispatch()
}

// warnOf logs one line for all the slow calls, if one of them is new or has doubled its time.
func (p *pool) warnOf(slow []*runner, now time.Time) {
	if len(slow) == 0 || now.Sub(p.warnedAt) < slowCall {
		return
	}
	oldest, isDue := slow[0], false
	for _, runner := range slow {
		ageAtLastLine := p.warnedAt.Sub(runner.began)
		isDue = isDue || ageAtLastLine < slowCall || now.Sub(runner.began) >= 2*ageAtLastLine
		if runner.began.Before(oldest.began) {
			oldest = runner
		}
	}
	if isDue {
		p.warnedAt = now
		message := fmt.Sprint("a handler has been running for ", now.Sub(oldest.began).Truncate(time.Second))
		p.log.Warn(message, append(whereIs(oldest.deliveries), "slow calls", len(slow))...)
	}
}
