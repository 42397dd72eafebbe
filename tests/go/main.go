// A worker for the tests. It sends one Ack for each record, as most first clients do, and runs
// all its sessions on one channel. It prints each record's "order" header, key and value.
package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	pb "topicwire/v1"
)

var (
	servers  = flag.String("server", "", "addresses, separated by commas; the first that answers is used")
	topic    = flag.String("topic", "", "the topic, and the id of the group")
	sessions = flag.Int("sessions", 1, "how many sessions share the channel")
	window   = flag.Uint("window", 500, "window.max_records")
	work     = flag.Duration("work", 0, "how long each record takes")
	compress = flag.Bool("gzip", false, "compress requests")
	ca       = flag.String("ca", "", "the server's CA, in PEM")
	identity = flag.String("identity", "", "a certificate and its key in PEM, read at each handshake")
)

var (
	output     = bufio.NewWriter(os.Stdout)
	outputLock sync.Mutex
)

func main() {
	flag.Parse()
	log.SetFlags(log.Lmicroseconds)
	stop, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	client := pb.NewConsumerServiceClient(connect())
	var running sync.WaitGroup
	for range *sessions {
		running.Go(func() { keepOpen(stop, client) })
	}
	running.Wait()
}

func connect() *grpc.ClientConn {
	var state resolver.State
	for address := range strings.SplitSeq(*servers, ",") {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address})
	}
	addresses := manual.NewBuilderWithScheme("fixed")
	addresses.InitialState(state)
	options := []grpc.DialOption{
		grpc.WithResolvers(addresses),
		grpc.WithTransportCredentials(transport()),
		grpc.WithNoProxy(),
	}
	if *compress {
		options = append(options, grpc.WithDefaultCallOptions(grpc.UseCompressor(gzip.Name)))
	}
	channel, err := grpc.NewClient("fixed:///127.0.0.1", options...)
	if err != nil {
		log.Fatal(err)
	}
	return channel
}

func transport() credentials.TransportCredentials {
	if *ca == "" {
		return insecure.NewCredentials()
	}
	pem, err := os.ReadFile(*ca)
	roots := x509.NewCertPool()
	if err != nil || !roots.AppendCertsFromPEM(pem) {
		log.Fatalf("cannot read %s: %v", *ca, err)
	}
	return credentials.NewTLS(&tls.Config{
		RootCAs:            roots,
		ClientSessionCache: tls.NewLRUClientSessionCache(1),
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			certificate, err := tls.LoadX509KeyPair(*identity, *identity)
			return &certificate, err
		},
	})
}

func keepOpen(stop context.Context, client pb.ConsumerServiceClient) {
	for stop.Err() == nil {
		err := runSession(stop, client)
		switch status.Code(err) {
		case codes.OK:
		case codes.Unavailable, codes.Unauthenticated, codes.ResourceExhausted, codes.Aborted:
			log.Printf("ended: %v", err)
			time.Sleep(50 * time.Millisecond)
		default:
			log.Fatalf("failed: %v", err)
		}
	}
}

func runSession(stop context.Context, client pb.ConsumerServiceClient) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stream, err := client.Subscribe(ctx)
	if err != nil {
		return err
	}
	var sendLock sync.Mutex
	// A failed send shows as the status of the next Recv.
	send := func(request *pb.SubscribeRequest) {
		sendLock.Lock()
		defer sendLock.Unlock()
		_ = stream.Send(request)
	}
	send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Open{Open: &pb.Open{
		Topics:     &pb.TopicFilter{Names: []string{*topic}},
		Membership: &pb.Open_Group{Group: &pb.GroupMembership{Id: *topic}},
		Window:     &pb.Window{MaxRecords: uint32(*window)},
	}}})
	defer context.AfterFunc(stop, func() {
		send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Close{Close: &pb.Close{}}})
	})()
	for {
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if opened := response.GetOpened(); opened != nil {
			log.Printf("opened on %s", opened.GetReplica())
		}
		records := response.GetBatch().GetRecords()
		for _, record := range records {
			time.Sleep(*work)
			ack := &pb.Ack{Ids: []uint64{record.GetId()}}
			send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Ack{Ack: ack}})
		}
		report(records)
	}
}

func report(records []*pb.ConsumedRecord) {
	outputLock.Lock()
	defer outputLock.Unlock()
	for _, record := range records {
		order := record.GetHeaders()[1].GetValueBytes()
		fmt.Fprintf(output, "%s %s %s\n", order, record.GetKeyBytes(), record.GetValueBytes())
	}
	if err := output.Flush(); err != nil {
		log.Fatal(err)
	}
}
