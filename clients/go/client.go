// Package topicwire runs Kafka workers on a topicwire server. Package topicwire/v1 has the generated
// messages and stubs.
package topicwire

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"math"
	"math/rand/v2"
	"regexp"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "topicwire/v1"
)

const (
	firstDelay   = 100 * time.Millisecond
	longestDelay = 5 * time.Second
	// It takes a whole batch in one system call.
	readBufferBytes = 256 << 10
	// As much as a session's window, so that HTTP/2 does not hold up a distant worker.
	flowControlBytes = 16 << 20
)

// To gRPC, an address that is only a port is on localhost.
var local = regexp.MustCompile(`^(unix(-abstract)?:.*|(dns:///)?(localhost|127\.0\.0\.1|\[::1\]|)(:\d+)?)$`)

// Client reaches one topicwire server, or a load balancer in front of several. Do not change or copy
// it after its first use.
type Client struct {
	// The default is localhost:50051.
	Address string
	// Nil connects without TLS.
	TLS *tls.Config
	// Token is called for each call, and each time a session opens.
	Token func(context.Context) (string, error)
	// Without TLS the token goes only to this machine, unless this is set, as where a mesh provides TLS.
	AllowPlaintextToken bool
	// A consumer that has never reached the server gives up after this. The default is 30 seconds.
	ConnectTimeout time.Duration
	// The default is slog.Default.
	Logger *slog.Logger

	mutex      sync.Mutex
	connection *grpc.ClientConn
}

// Consume calls handle for each record. A nil error acks the record, and any other error, or a
// panic, nacks it.
//
// When ctx is done it lets the running handlers finish, commits, and returns nil. It returns an
// *Error where no retry can help, or if that last commit may not have been stored.
func (c *Client) Consume(ctx context.Context, subscription Subscription, handle func(context.Context, Record) error) error {
	return c.Transform(ctx, subscription, func(ctx context.Context, record Record) ([]Output, error) {
		return nil, handle(ctx, record)
	})
}

// Transform is like Consume, and writes the outputs together with the ack.
func (c *Client) Transform(ctx context.Context, subscription Subscription, handle func(context.Context, Record) ([]Output, error)) error {
	subscription.BatchSize = 1
	return c.keepOpen(ctx, &subscription, false, func(ctx context.Context, one []delivery) ([]Output, error) {
		return handle(ctx, one[0].record())
	})
}

// ConsumeBatches is like Consume, with several records at a time. They succeed or fail together,
// and after a failure they come again in smaller batches, unless a Nack names the Record at fault.
func (c *Client) ConsumeBatches(ctx context.Context, subscription Subscription, handle func(context.Context, []Record) error) error {
	return c.TransformBatches(ctx, subscription, func(ctx context.Context, records []Record) ([]Output, error) {
		return nil, handle(ctx, records)
	})
}

// TransformBatches is like ConsumeBatches, and writes the outputs together with the ack.
func (c *Client) TransformBatches(ctx context.Context, subscription Subscription, handle func(context.Context, []Record) ([]Output, error)) error {
	return c.keepOpen(ctx, &subscription, true, func(ctx context.Context, deliveries []delivery) ([]Output, error) {
		records := make([]Record, len(deliveries))
		for at, it := range deliveries {
			records[at] = it.record()
		}
		return handle(ctx, records)
	})
}

// Produce returns when all are stored. After an error, some of them may be.
func (c *Client) Produce(ctx context.Context, outputs ...Output) ([]*pb.ProduceResponse_Result, error) {
	connection, err := c.Conn()
	if err != nil {
		return nil, err
	}
	var results []*pb.ProduceResponse_Result
	for _, request := range produceRequests(outputs) {
		var trailer metadata.MD
		response, err := pb.NewProducerServiceClient(connection).Produce(ctx, request, grpc.Trailer(&trailer))
		if err != nil {
			return results, c.convert(err, trailer)
		}
		results = append(results, response.Results...)
		for _, result := range response.Results {
			if result.Problem != nil {
				return results, &Error{codes.Unknown, result.Problem.Reason, result.Problem.Message}
			}
		}
	}
	return results, nil
}

// Conn is for the stubs in topicwire/v1. Its calls carry the token.
func (c *Client) Conn() (*grpc.ClientConn, error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.connection == nil {
		connection, failure := c.dial()
		if failure != nil {
			return nil, failure
		}
		c.connection = connection
	}
	return c.connection, nil
}

// Close closes Conn. Consumers have their own connections.
func (c *Client) Close() error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.connection == nil {
		return nil
	}
	return c.connection.Close()
}

func (c *Client) keepOpen(ctx context.Context, subscription *Subscription, isBatched bool, handle handler) error {
	if err := subscription.fillDefaults(); err != nil {
		return err
	}
	throttle := &throttle{logger: c.logger(), budgets: map[string]budget{}}
	work := &work{subscription, subscription.message(isBatched), handle, isBatched, throttle}
	giveUpAt := time.Now().Add(cmp.Or(c.ConnectTimeout, 30*time.Second))
	hasOpened, delay := false, firstDelay
	member := c.newMember(ctx, work)
	defer func() { member.stop() }()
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
		canTakeOver := session.hasLease && failure.Reason == ""
		if session.wasClosed {
			if unfinished = failure; !canTakeOver {
				break
			}
		}
		hasOpened = hasOpened || session.isOpen()
		needsToken := hasOpened && c.Token != nil && failure.Code == codes.Unauthenticated
		isUnreachable := !hasOpened && failure.Reason == "" && time.Now().After(giveUpAt)
		if isUnreachable || !failure.IsRetriable() && !needsToken {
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
		if delay = min(2*delay, longestDelay); member.awaitsSession() || session.isOpen() && time.Since(began) > longestDelay {
			delay = firstDelay
		}
		pause, cancel := context.WithTimeout(context.Background(), delay/2+rand.N(delay/2))
		member.awaitStop(pause, ctx)
		cancel()
	}
	return unfinished
}

func (c *Client) dial() (*grpc.ClientConn, *Error) {
	transport := insecure.NewCredentials()
	if c.TLS != nil {
		transport = credentials.NewTLS(c.TLS)
	} else if c.Token != nil && !c.AllowPlaintextToken && !local.MatchString(c.address()) {
		const fault = "the token would travel without TLS; set TLS, or else AllowPlaintextToken"
		return nil, &Error{codes.InvalidArgument, "", c.address() + ": " + fault}
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 20 * time.Second, Timeout: 10 * time.Second}),
		grpc.WithReadBufferSize(readBufferBytes),
		grpc.WithInitialWindowSize(flowControlBytes),
		grpc.WithInitialConnWindowSize(flowControlBytes),
		// The session's Window.MaxMessageBytes is the limit.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	}
	if c.Token != nil {
		options = append(options, grpc.WithPerRPCCredentials(bearer(c.Token)))
	}
	connection, err := grpc.NewClient(c.address(), options...)
	if err != nil {
		return nil, &Error{codes.InvalidArgument, "", err.Error()}
	}
	return connection, nil
}

func (c *Client) address() string { return cmp.Or(c.Address, "localhost:50051") }

func (c *Client) logger() *slog.Logger { return cmp.Or(c.Logger, slog.Default()) }

type bearer func(context.Context) (string, error)

func (b bearer) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	token, err := b(ctx)
	if err != nil {
		return nil, status.Errorf(codes.Unauthenticated, "the token function has failed: %v", err)
	}
	return map[string]string{"authorization": "Bearer " + strings.TrimSpace(token)}, nil
}

// RequireTransportSecurity is false, since dial has decided where the token may go.
func (bearer) RequireTransportSecurity() bool { return false }
