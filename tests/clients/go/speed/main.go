// Reads COUNT records in a group, and prints the seconds from the first to the last, and then its CPU seconds.
// With BATCH_ORDER, BATCH_HANDLERS or BATCH_WORK_MS in the environment, the library reads batches.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"topicwire"
)

var (
	count, seen int
	began       time.Time
	cpuBegan    time.Duration
)

func cpuTime() time.Duration {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func handle(value []byte) {
	if len(value) == 0 {
		log.Fatal("a value is empty")
	} else if seen++; seen == 1 {
		began, cpuBegan = time.Now(), cpuTime()
	} else if seen == count {
		fmt.Println(time.Since(began).Seconds())
		fmt.Println((cpuTime() - cpuBegan).Seconds())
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
		for _, record := range records {
			handle(record.Value)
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
		log.Fatal(client.Consume(ctx, subscription, func(_ context.Context, record topicwire.Record) error {
			handle(record.Value)
			return nil
		}))
	case "native":
		consumer := must(kgo.NewClient(kgo.SeedBrokers(address), kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic)))
		for {
			consumer.PollFetches(ctx).EachRecord(func(record *kgo.Record) { handle(record.Value) })
		}
	}
}
