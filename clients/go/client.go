// Package topicwire runs Kafka workers on a topicwire server. Package topicwire/v1 has the generated
// messages and stubs, and package topicwire/oteltopicwire has spans and metrics for handlers.
package topicwire

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc"
)

// Client reaches one topicwire server, or a load balancer in front of several. Do not change or copy
// it after its first use.
type Client struct {
	// The default is localhost:50051.
	Address string
	// Nil connects without TLS. With GetClientCertificate, a certificate can be renewed.
	TLS *tls.Config
	// Token is called for each call, and each time a session opens.
	Token func(context.Context) (string, error)
	// Without TLS the token goes only to this machine, unless this is set, as where a mesh provides TLS.
	AllowPlaintextToken bool
	// A call waits this long for a server, and so does a consumer that has never reached one. The
	// default is 30 seconds, but for a consumer from Start it is to try for ever.
	ConnectTimeout time.Duration
	// The default is slog.Default.
	Logger *slog.Logger
	// Interceptor runs around each call of a handler.
	Interceptor Interceptor

	mutex      sync.Mutex
	connection *grpc.ClientConn
}

// Interceptor must call handle once, and return its error.
type Interceptor func(ctx context.Context, call Call, handle func(context.Context) error) error

// Call is one call of a handler.
type Call struct {
	// The group, the queue or the broadcast's prefix. It is empty for a Groupless consumer.
	Group   string
	Records []Record
	IsBatch bool
}

// Consume calls handle for each record. A nil error acks the record, and any other error, or a
// panic, nacks it.
//
// When ctx is done it lets the running handlers finish, commits, and returns nil. It returns an
// *Error where no retry can help, or if that last commit may not have been stored.
func (c *Client) Consume(ctx context.Context, subscription Subscription, handle func(context.Context, Record) error) error {
	return c.Transform(ctx, subscription, withoutOutputs(handle))
}

// Transform is like Consume, and writes the outputs together with the ack.
func (c *Client) Transform(ctx context.Context, subscription Subscription, handle func(context.Context, Record) ([]Output, error)) error {
	return wait(c.start(ctx, subscription, ofRecords(handle), false, c.connectTimeout()))
}

// ConsumeBatches is like Consume, with several records at a time. They succeed or fail together,
// and after a failure they come again in smaller batches, unless a Nack names the Record at fault.
func (c *Client) ConsumeBatches(ctx context.Context, subscription Subscription, handle func(context.Context, []Record) error) error {
	return c.TransformBatches(ctx, subscription, withoutOutputs(handle))
}

// TransformBatches is like ConsumeBatches, and writes the outputs together with the ack.
func (c *Client) TransformBatches(ctx context.Context, subscription Subscription, handle func(context.Context, []Record) ([]Output, error)) error {
	return wait(c.start(ctx, subscription, ofBatches(handle), true, c.connectTimeout()))
}

// Start is like Consume, but it returns at once. It fails only for a Subscription that is not valid.
func (c *Client) Start(ctx context.Context, subscription Subscription, handle func(context.Context, Record) error) (*Consumer, error) {
	return c.StartTransform(ctx, subscription, withoutOutputs(handle))
}

// StartTransform is to Transform what Start is to Consume.
func (c *Client) StartTransform(ctx context.Context, subscription Subscription, handle func(context.Context, Record) ([]Output, error)) (*Consumer, error) {
	return c.start(ctx, subscription, ofRecords(handle), false, c.ConnectTimeout)
}

// StartBatches is to ConsumeBatches what Start is to Consume.
func (c *Client) StartBatches(ctx context.Context, subscription Subscription, handle func(context.Context, []Record) error) (*Consumer, error) {
	return c.StartTransformBatches(ctx, subscription, withoutOutputs(handle))
}

// StartTransformBatches is to TransformBatches what Start is to Consume.
func (c *Client) StartTransformBatches(ctx context.Context, subscription Subscription, handle func(context.Context, []Record) ([]Output, error)) (*Consumer, error) {
	return c.start(ctx, subscription, ofBatches(handle), true, c.ConnectTimeout)
}

func (c *Client) logger() *slog.Logger { return cmp.Or(c.Logger, slog.Default()) }

func wait(consumer *Consumer, err error) error {
	if err != nil {
		return err
	}
	return consumer.Wait()
}

func withoutOutputs[Input any](handle func(context.Context, Input) error) func(context.Context, Input) ([]Output, error) {
	return func(ctx context.Context, input Input) ([]Output, error) { return nil, handle(ctx, input) }
}

func ofRecords(handle func(context.Context, Record) ([]Output, error)) handler {
	return func(ctx context.Context, one []delivery) ([]Output, error) { return handle(ctx, one[0].record()) }
}

func ofBatches(handle func(context.Context, []Record) ([]Output, error)) handler {
	return func(ctx context.Context, deliveries []delivery) ([]Output, error) {
		return handle(ctx, recordsOf(deliveries))
	}
}

func (h handler) interceptedBy(intercept Interceptor, group string, isBatch bool) handler {
	return func(ctx context.Context, deliveries []delivery) (outputs []Output, err error) {
		err = intercept(ctx, Call{group, recordsOf(deliveries), isBatch}, func(ctx context.Context) (err error) {
			outputs, err = h(ctx, deliveries)
			return err
		})
		return outputs, err
	}
}

func recordsOf(deliveries []delivery) []Record {
	records := make([]Record, len(deliveries))
	for at, it := range deliveries {
		records[at] = it.record()
	}
	return records
}
