// A member of a consumer group on franz-go, with that library's automatic commits. It prints the
// partition and offset of each record, and leaves the group on SIGTERM.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var assignors = map[string]kgo.Opt{
	"range":              kgo.Balancers(kgo.RangeBalancer()),
	"roundrobin":         kgo.Balancers(kgo.RoundRobinBalancer()),
	"cooperative-sticky": kgo.Balancers(kgo.CooperativeStickyBalancer()),
	"uniform":            kgo.ServerSideBalancer(),
}

func main() {
	broker := flag.String("broker", "", "the address of a broker")
	topic := flag.String("topic", "", "the topic, and also the group's id")
	name := flag.String("name", "", "the client id")
	assignor := flag.String("assignor", "", "Kafka's name for the assignor; uniform selects KIP-848")
	flag.Parse()

	stopped, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	client, err := kgo.NewClient(
		kgo.SeedBrokers(*broker),
		kgo.ClientID(*name),
		kgo.ConsumerGroup(*topic),
		kgo.ConsumeTopics(*topic),
		kgo.HeartbeatInterval(300*time.Millisecond),
		kgo.FetchMaxWait(500*time.Millisecond),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
		assignors[*assignor],
	)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	for stopped.Err() == nil {
		fetches := client.PollFetches(stopped)
		fetches.EachError(func(_ string, _ int32, err error) { log.Print(err) })
		fetches.EachRecord(func(record *kgo.Record) { fmt.Println(record.Partition, record.Offset) })
	}
}
