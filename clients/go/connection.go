package topicwire

import (
	"cmp"
	"context"
	"math"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	// It takes a whole batch in one system call.
	readBufferBytes = 256 << 10
	// As much as a session's window, so that HTTP/2 does not hold up a distant worker.
	flowControlBytes = 16 << 20
	// The server answers every call sooner. It ends one whose server vanished just as it began.
	callTimeout = 3 * time.Minute
)

// To gRPC, an address that is only a port is on localhost.
var local = regexp.MustCompile(`^(unix(-abstract)?:.*|(dns:///)?(localhost|127\.0\.0\.1|\[::1\]|)(:\d+)?)$`)

// By default the delay between attempts grows to two minutes.
var quickReconnects = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: firstDelay, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
	MinConnectTimeout: 20 * time.Second,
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

// Close closes Conn. Consumers have their own connections, and a later call opens a new one.
func (c *Client) Close() error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	connection := c.connection
	if c.connection = nil; connection == nil {
		return nil
	}
	return connection.Close()
}

// call waits for a server, and then sends the request once.
func (c *Client) call(ctx context.Context, method string, request, response any) error {
	connection, err := c.Conn()
	if err != nil {
		return err
	}
	// Without a connection the call fails at once, and its error says why there is none.
	whenReady := grpc.WaitForReady(c.waitForServer(ctx, connection))
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var trailer metadata.MD
	if err := connection.Invoke(ctx, method, request, response, whenReady, grpc.Trailer(&trailer)); err != nil {
		return c.convert(err, trailer)
	}
	return nil
}

func (c *Client) waitForServer(ctx context.Context, connection *grpc.ClientConn) bool {
	ctx, cancel := context.WithTimeout(ctx, c.connectTimeout())
	defer cancel()
	for state := connection.GetState(); state != connectivity.Ready; state = connection.GetState() {
		connection.Connect()
		if state == connectivity.Shutdown || !connection.WaitForStateChange(ctx, state) {
			return false
		}
	}
	return true
}

// mayRetry counts on credentials that have worked before being renewed by the next attempt.
func (c *Client) mayRetry(failure *Error, hasOpened bool) bool {
	isRenewable := c.Token != nil || c.TLS != nil && c.TLS.GetClientCertificate != nil
	return failure.IsRetriable() || hasOpened && isRenewable && failure.Code == codes.Unauthenticated
}

func (c *Client) connectTimeout() time.Duration { return cmp.Or(c.ConnectTimeout, 30*time.Second) }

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
		grpc.WithConnectParams(quickReconnects),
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
