package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"topicwire"
)

func handle(_ context.Context, record topicwire.Record) error {
	_, err := fmt.Println(record.Topic, record.Partition, record.Offset)
	return err
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	client := topicwire.Client{Address: os.Getenv("TOPICWIRE_SERVER")}
	orders := topicwire.Subscription{Pattern: "orders.*", Group: "billing", Concurrency: 8,
		MaxAttempts: 5, DeadLetterTopic: "billing-dead"}
	if err := client.Consume(ctx, orders, handle); err != nil {
		log.Fatal(err)
	}
}
