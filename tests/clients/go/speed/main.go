// Handles COUNT records, and prints the seconds from the first to the last, and then its CPU seconds.
// tests/clients/README.md has the modes.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"topicwire"
	pb "topicwire/v1"
)

var (
	mode, address, topic, group = os.Args[1], os.Args[2], os.Args[3], os.Args[4]
	count                       = must(strconv.ParseInt(os.Args[5], 10, 64))
	seen                        atomic.Int64
	began                       time.Time
	cpuBegan                    time.Duration
)

func cpuTime() time.Duration {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func read(value []byte) {
	if len(value) == 0 {
		log.Fatal("a value is empty")
	} else if number := seen.Add(1); number == 1 {
		began, cpuBegan = time.Now(), cpuTime()
	} else if number == count {
		fmt.Println(time.Since(began).Seconds())
		fmt.Println((cpuTime() - cpuBegan).Seconds())
		if mode != "copy" {
			os.Exit(0)
		}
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
	subscription.Concurrency = must(strconv.Atoi(os.Getenv("BATCH_HANDLERS")))
	work := must(time.ParseDuration(os.Getenv("BATCH_WORK_MS") + "ms"))
	return client.ConsumeBatches(ctx, subscription, func(_ context.Context, records []topicwire.Record) error {
		time.Sleep(work)
		for _, record := range records {
			read(record.Value)
		}
		return nil
	})
}

func produce(ctx context.Context, client *topicwire.Client) {
	value := make([]byte, 500)
	for {
		outputs := make([]topicwire.Output, 1000)
		for at := range outputs {
			outputs[at] = topicwire.Output{Topic: topic, Key: []byte(strconv.Itoa(at)), Value: value}
		}
		for range must(client.Produce(ctx, outputs...)) {
			read(value)
		}
	}
}

func main() {
	ctx, client := context.Background(), &topicwire.Client{Address: address}
	subscription := topicwire.Subscription{Topics: []string{topic}, Group: group, Decode: mode == "decode"}
	switch mode {
	case "native":
		consumer := must(kgo.NewClient(kgo.SeedBrokers(address), kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic)))
		for {
			consumer.PollFetches(ctx).EachRecord(func(record *kgo.Record) { read(record.Value) })
		}
	case "batches":
		log.Fatal(consumeBatches(ctx, client, subscription))
	case "copy":
		subscription.Transactional = true
		log.Fatal(client.Transform(ctx, subscription, func(_ context.Context, record topicwire.Record) ([]topicwire.Output, error) {
			read(record.Value)
			return []topicwire.Output{{Topic: group, Key: record.Key, Value: record.Value}}, nil
		}))
	case "produce":
		for range 7 {
			go produce(ctx, client)
		}
		produce(ctx, client)
	case "retry":
		subscription.Order = topicwire.OrderNone
	case "queue":
		subscription.Group, subscription.Queue, subscription.Concurrency = "", group, 64
	case "filter":
		subscription.Filter = &pb.RecordFilter{KeyPrefixes: []string{"customer-"}}
	}
	failsSome := mode == "retry"
	log.Fatal(client.Consume(ctx, subscription, func(_ context.Context, record topicwire.Record) error {
		if failsSome && record.Offset%100 == 99 && record.Retries == 0 {
			return &topicwire.Nack{Reason: "once", Delay: 10 * time.Millisecond}
		}
		read(record.Value)
		return nil
	}))
}
