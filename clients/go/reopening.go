package topicwire

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	firstDelay   = 100 * time.Millisecond
	longestDelay = 5 * time.Second
)

// keepOpen opens one session after another, until ctx is done. If it has never reached the server,
// it fails after connectTimeout, unless that is zero.
func (c *Client) keepOpen(ctx context.Context, work *work, connectTimeout time.Duration) error {
	giveUpAt := time.Now().Add(connectTimeout)
	hasOpened, delay := false, firstDelay
	member := c.newMember(ctx, work)
	defer func() {
		member.stop()
		work.status.losePartitions()
	}()
	// What broke a stream after Close, until a later session has committed in its place.
	var unfinished error
	for !member.isStopping(ctx) {
		session, began := c.newSession(work, member), time.Now()
		failure := session.run(ctx)
		// The server gives that reason only once the last commit is stored.
		if failure == nil || session.wasClosed && failure.Reason == "SHUTTING_DOWN" {
			return nil
		} else if !session.isOpen() && member.isStopping(ctx) {
			break
		}
		work.status.note(failure)
		canTakeOver := session.hasLease && failure.Reason == ""
		if session.wasClosed {
			if unfinished = failure; !canTakeOver {
				break
			}
		}
		hasOpened = hasOpened || session.isOpen()
		isUnreachable := !hasOpened && failure.Reason == "" && connectTimeout != 0 && time.Now().After(giveUpAt)
		if isUnreachable || !c.mayRetry(failure, hasOpened) {
			return failure
		}
		if session.hasMoved {
			c.logger().Info("moving to another instance")
			delay = firstDelay
			continue
		}
		if session.isOpen() {
			c.logger().Warn("the session has ended", "error", failure)
		} else if failure.Reason != "" || !member.awaitsSession() {
			c.logger().Warn("no session has opened", "error", failure)
		}
		if session.isOpen() && !canTakeOver {
			member.stop()
			member = c.newMember(ctx, work)
		}
		if !member.awaitsSession() {
			work.status.losePartitions()
		}
		if delay = min(2*delay, longestDelay); member.awaitsSession() || session.isOpen() && time.Since(began) > longestDelay {
			delay = firstDelay
		}
		pause, cancel := context.WithTimeout(context.Background(), delay/2+rand.N(delay/2))
		member.awaitStop(pause, ctx)
		cancel()
	}
	return unfinished
}
