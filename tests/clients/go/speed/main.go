// Reads COUNT records in a group, and prints the seconds from the first to the last. With BATCH_ORDER,
// BATCH_HANDLERS or BATCH_WORK_MS in the environment, the library reads batches.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"topicwire"
	pb "topicwire/v1"
)

var (
	count, seen int
	began       time.Time
)

func handle() {
	if seen++; seen == 1 {
		began = time.Now()
	} else if seen == count {
		fmt.Println(time.Since(began).Seconds())
		os.Exit(0)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func consumeBatches(ctx context.Context, client *topicwire.Client, subscription topicwire.Subscription) error {
	orders := map[string]topicwire.Order{"none": topicwire.OrderNone, "partition": topicwire.OrderPartition}
	subscription.Order = orders[os.Getenv("BATCH_ORDER")]
	subscription.Concurrency = must(strconv.Atoi(cmp.Or(os.Getenv("BATCH_HANDLERS"), "1")))
	work := must(time.ParseDuration(cmp.Or(os.Getenv("BATCH_WORK_MS"), "0") + "ms"))
	var mutex sync.Mutex
	return client.ConsumeBatches(ctx, subscription, func(_ context.Context, records []topicwire.Record) error {
		time.Sleep(work)
		mutex.Lock()
		defer mutex.Unlock()
		for range records {
			handle()
		}
		return nil
	})
}

func main() {
	mode, address, topic, group := os.Args[1], os.Args[2], os.Args[3], os.Args[4]
	count = must(strconv.Atoi(os.Args[5]))
	ctx, client := context.Background(), topicwire.Client{Address: address}
	switch mode {
	case "library":
		subscription := topicwire.Subscription{Topics: []string{topic}, Group: group}
		if os.Getenv("BATCH_ORDER")+os.Getenv("BATCH_HANDLERS")+os.Getenv("BATCH_WORK_MS") != "" {
			log.Fatal(consumeBatches(ctx, &client, subscription))
		}
		log.Fatal(client.Consume(ctx, subscription, func(context.Context, topicwire.Record) error {
			handle()
			return nil
		}))
	case "stubs":
		stream := must(pb.NewConsumerServiceClient(must(client.Conn())).Subscribe(ctx))
		membership := &pb.Open_Group{Group: &pb.GroupMembership{Id: group}}
		open := &pb.Open{Topics: &pb.TopicFilter{Names: []string{topic}}, Membership: membership}
		must(0, stream.Send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Open{Open: open}}))
		for {
			if records := must(stream.Recv()).GetBatch().GetRecords(); len(records) > 0 {
				for range records {
					handle()
				}
				ack := &pb.Ack{Through: records[len(records)-1].Id}
				must(0, stream.Send(&pb.SubscribeRequest{Command: &pb.SubscribeRequest_Ack{Ack: ack}}))
			}
		}
	case "native":
		consumer := must(kgo.NewClient(kgo.SeedBrokers(address), kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic)))
		for {
			consumer.PollFetches(ctx).EachRecord(func(*kgo.Record) { handle() })
		}
	}
}
