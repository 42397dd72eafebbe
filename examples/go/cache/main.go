// Cache keeps the latest value of each key of the topic "flags", and serves them over HTTP.
package main

import (
	"cmp"
	"context"
	"log"
	"net/http"
	"os"
	"sync"

	"topicwire"
)

func main() {
	var flags sync.Map
	ctx, client := context.Background(), topicwire.Client{Address: os.Getenv("TOPICWIRE_SERVER")}
	all := topicwire.Subscription{Topics: []string{"flags"}, Groupless: true, Start: topicwire.Earliest, RequireTopics: true}
	consumer, err := client.Start(ctx, all, func(_ context.Context, record topicwire.Record) error {
		if record.Value == nil {
			flags.Delete(string(record.Key))
		} else {
			flags.Store(string(record.Key), record.Value)
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	// The port opens only once the cache is complete.
	if err := consumer.CaughtUp(ctx); err != nil {
		log.Fatal(err)
	}
	http.HandleFunc("GET /ready", func(response http.ResponseWriter, _ *http.Request) {
		if !consumer.IsReady() {
			response.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	http.HandleFunc("GET /flags/{key}", func(response http.ResponseWriter, request *http.Request) {
		if value, found := flags.Load(request.PathValue("key")); found {
			response.Header().Set("Content-Type", "application/octet-stream")
			response.Write(value.([]byte))
		} else {
			http.NotFound(response, request)
		}
	})
	log.Fatal(http.ListenAndServe(cmp.Or(os.Getenv("LISTEN"), "localhost:8080"), nil))
}
