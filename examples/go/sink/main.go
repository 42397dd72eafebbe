// Sink copies the topic "payments" into SQLite. It stores its offsets in the transaction that stores
// the rows, so each record is there once, however the program ends.
package main

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	_ "modernc.org/sqlite"

	"topicwire"
)

const schema = `
	CREATE TABLE IF NOT EXISTS payments (key BLOB, value BLOB);
	CREATE TABLE IF NOT EXISTS offsets (partition INTEGER PRIMARY KEY, topic_id TEXT, next INTEGER)`

type sink struct{ db *sql.DB }

// storedOffsets begins a partition at 0 if it is new, or if its topic was created again.
func (s sink) storedOffsets(ctx context.Context, partitions []topicwire.Assignment) (map[topicwire.TopicPartition]int64, error) {
	const claim = `INSERT INTO offsets VALUES (?1, ?2, 0) ON CONFLICT DO
		UPDATE SET next = iif(topic_id = ?2, next, 0), topic_id = ?2 RETURNING next`
	offsets := map[topicwire.TopicPartition]int64{}
	for _, it := range partitions {
		var next int64
		if err := s.db.QueryRowContext(ctx, claim, it.Partition, it.TopicID).Scan(&next); err != nil {
			return nil, err
		}
		offsets[it.TopicPartition] = next
	}
	return offsets, nil
}

func (s sink) store(ctx context.Context, records []topicwire.Record) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	// A record can still come twice, as when its ack is lost, so the stored offset decides.
	const insert = `
		INSERT INTO payments SELECT ?3, ?4 FROM offsets WHERE partition = ?1 AND next <= ?2;
		UPDATE offsets SET next = max(next, ?2 + 1) WHERE partition = ?1`
	for _, it := range records {
		if _, err := tx.ExecContext(ctx, insert, it.Partition, it.Offset, it.Key, it.Value); err != nil {
			return err
		}
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	fmt.Println("stored", len(records))
	return nil
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	db, err := sql.Open("sqlite", "payments.db?_txlock=immediate&_pragma=busy_timeout(10000)")
	if err != nil {
		log.Fatal(err)
	} else if _, err := db.Exec(schema); err != nil {
		log.Fatal(err)
	}
	client := topicwire.Client{Address: os.Getenv("TOPICWIRE_SERVER")}
	payments := topicwire.Subscription{Topics: []string{"payments"}, Group: "ledger", OnAssigned: sink{db}.storedOffsets}
	if err := client.ConsumeBatches(ctx, payments, sink{db}.store); err != nil {
		log.Fatal(err)
	}
}
