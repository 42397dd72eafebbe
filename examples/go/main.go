// A pool of workers on one topicwire session. Put your own code in work.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	pb "worker/topicwire/v1"
)

const workers = 8

var passing = []codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.Aborted}

var open = &pb.Open{
	Topics:     &pb.TopicFilter{Pattern: cmp.Or(os.Getenv("PATTERN"), "orders.*")},
	Membership: &pb.Open_Group{Group: &pb.GroupMembership{Id: cmp.Or(os.Getenv("GROUP"), "workers")}},
	OnePerKey:  true,
	Window:     &pb.Window{MaxRecords: 4 * workers},
}

// The context ends when the partition is no longer ours.
func work(_ context.Context, from place, record *pb.ConsumedRecord) error {
	if string(record.GetValueBytes()) == "flaky" && record.Retries == 0 {
		return errors.New("not yet")
	}
	_, err := fmt.Println(from.topic, from.partition, record.GetOffset())
	return err
}

type place struct {
	topic     string
	partition int32
}

type lease struct {
	context.Context
	end context.CancelFunc
}

func session(stop context.Context, client pb.ConsumerServiceClient) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stream, err := client.Subscribe(ctx)
	if err != nil {
		return err
	}
	var sending sync.Mutex
	send := func(request *pb.SubscribeRequest) {
		sending.Lock()
		defer sending.Unlock()
		_ = stream.Send(request) // If it fails, Recv says why.
	}
	send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Open{Open: open}})
	defer context.AfterFunc(stop, func() {
		send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Close{Close: &pb.Close{}}})
	})()

	pool, leases := make(chan struct{}, workers), map[place]lease{}
	handle := func(ours lease, from place, record *pb.ConsumedRecord) {
		pool <- struct{}{}
		defer func() { <-pool }()
		ids := []uint64{record.Id}
		if ours.Err() != nil {
			return
		} else if err := work(ours, from, record); err == nil {
			send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Ack{Ack: &pb.Ack{Ids: ids}}})
		} else {
			nack := &pb.Nack{Ids: ids, Reason: strings.ToValidUTF8(err.Error(), "?")}
			send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Nack{Nack: nack}})
		}
	}
	for {
		event, err := stream.Recv()
		if err != nil {
			return err
		}
		for _, it := range event.GetAssigned().GetPartitions() {
			ours, end := context.WithCancel(ctx)
			leases[place{it.Topic, it.GetPartition()}] = lease{ours, end}
		}
		for _, record := range event.GetBatch().GetRecords() {
			from := place{event.GetBatch().Topic, event.GetBatch().GetPartition()}
			go handle(leases[from], from, record)
		}
		for _, it := range event.GetRevoking().GetPartitions() {
			time.AfterFunc(event.GetRevoking().Grace.AsDuration(), leases[place{it.Topic, it.GetPartition()}].end)
		}
		for _, it := range event.GetRevoked().GetPartitions() {
			leases[place{it.Topic, it.GetPartition()}].end()
			delete(leases, place{it.Topic, it.GetPartition()})
		}
		if notice := event.GetNotice(); notice != nil {
			log.Print(notice.Problem.Message)
		}
	}
}

func main() {
	stop, release := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer release()
	connection, err := grpc.NewClient(cmp.Or(os.Getenv("TOPICWIRE_SERVER"), "127.0.0.1:50051"),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 20 * time.Second}))
	if err != nil {
		log.Fatal(err)
	}
	for pause := 200 * time.Millisecond; stop.Err() == nil; pause = min(2*pause, 5*time.Second) {
		began := time.Now()
		err := session(stop, pb.NewConsumerServiceClient(connection))
		if errors.Is(err, io.EOF) {
			return
		} else if !slices.Contains(passing, status.Code(err)) {
			log.Fatal(err)
		} else if time.Since(began) > 30*time.Second {
			pause = 200 * time.Millisecond
		}
		log.Print("opening again: ", err)
		time.Sleep(pause/2 + rand.N(pause/2))
	}
}
