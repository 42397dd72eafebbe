package topicwire

import (
	"cmp"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// Error is a failed call.
type Error struct {
	Code codes.Code
	// The server's, such as ACCESS_DENIED. Empty if it gave none.
	Reason  string
	Message string
}

func (e *Error) Error() string {
	return cmp.Or(e.Reason, e.Code.String()) + ": " + e.Message
}

// IsRetriable says whether the same call may succeed later.
func (e *Error) IsRetriable() bool {
	switch e.Code {
	case codes.Unavailable, codes.ResourceExhausted, codes.Aborted:
		return true
	case codes.Internal, codes.Unknown, codes.Canceled:
		// What gRPC makes of a stream that the network or a proxy has broken.
		return e.Reason == ""
	}
	return false
}

// Nack is an error by which a handler chooses what becomes of a record that has failed.
type Nack struct {
	Reason string
	// Zero goes by the subscription's Backoff.
	Delay time.Duration
	// No retry can help. It counts only with a DeadLetterTopic, or in a queue.
	DeadLetter bool
	// The one record of a batch that is at fault. The others come again, and lose no attempt.
	// Without it, the server finds that record by splitting the batch.
	Record *Record
}

func (n *Nack) Error() string { return n.Reason }

func (c *Client) convert(err error, trailer metadata.MD) *Error {
	failure := status.Convert(err)
	if reasons := trailer.Get("topicwire-reason"); len(reasons) > 0 {
		return &Error{failure.Code(), reasons[0], failure.Message()}
	}
	return &Error{failure.Code(), "", c.address() + ": " + failure.Message()}
}
