package topicwire

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

// The server's limits.
const (
	maxCommandBytes = 32 << 20
	maxReasonBytes  = 2048
)

// The most that a command adds to an Ack.
const ackFraming = 10

type handler func(context.Context, []delivery) ([]Output, error)

// outcome is what has come of one call. The zero outcome is a success without outputs.
type outcome struct {
	// The Ack of a success with outputs. It is encoded at once, since the handler may reuse their bytes.
	ack []byte
	// The library's own copy, which is safe to log and to send.
	failure *Nack
	// Where the handler panicked.
	stack []byte
}

func failed(reason string) outcome {
	return outcome{failure: &Nack{Reason: printable(reason)}}
}

// call contains every panic, also one in the methods of the error that the handler returns.
func (h handler) call(ctx context.Context, deliveries []delivery) (result outcome) {
	hasReturned := false
	defer func() {
		if !hasReturned {
			result = failed("panic: " + describe(recover()))
			result.stack = debug.Stack()
		}
	}()
	if outputs, err := h(ctx, deliveries); err != nil {
		result = failedWith(err)
	} else if len(outputs) > 0 {
		result = ackWith(outputs, deliveries)
	}
	hasReturned = true
	return result
}

func failedWith(err error) outcome {
	var failure Nack
	if choice := (*Nack)(nil); errors.As(err, &choice) && choice != nil {
		failure = *choice
	}
	failure.Reason = printable(err.Error())
	return outcome{failure: &failure}
}

// ackWith fails the call for outputs that would otherwise break the stream.
func ackWith(outputs []Output, deliveries []delivery) outcome {
	ack := &pb.Ack{Ids: appendIDs(nil, deliveries), Produce: produceRequests(outputs)}
	for _, it := range ack.Produce {
		if !utf8.ValidString(it.Topic) {
			return failed(fmt.Sprintf("an output cannot be encoded: its topic %q is not valid UTF-8", it.Topic))
		}
	}
	encoded, err := proto.Marshal(ack)
	if err != nil {
		return failed("an output cannot be encoded: " + err.Error())
	} else if size := len(encoded) + ackFraming; size > maxCommandBytes {
		return failed(fmt.Sprintf("the outputs need an ack of %d bytes, and the limit is %d", size, maxCommandBytes))
	}
	return outcome{ack: encoded}
}

// describe has its own guard, because fmt survives only one level of panics.
func describe(cause any) (text string) {
	defer func() {
		if recover() != nil {
			text = fmt.Sprintf("a %T that cannot be printed", cause)
		}
	}()
	return fmt.Sprint(cause)
}

// printable returns valid UTF-8 of at most maxReasonBytes.
func printable(text string) string {
	var kept strings.Builder
	for _, character := range text {
		if kept.Len()+utf8.RuneLen(character) > maxReasonBytes {
			break
		}
		kept.WriteRune(character)
	}
	return kept.String()
}
