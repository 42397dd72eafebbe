package topicwire

import (
	"context"
	"sync"

	pb "topicwire/v1"
)

// writer is the one goroutine that sends on a session's stream. The window bounds what waits here.
type writer struct {
	mutex    sync.Mutex
	acks     []uint64
	requests []*pb.SubscribeRequest
	hasWork  chan struct{}
}

func (w *writer) ack(deliveries []delivery) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.wake()
	w.acks = appendIDs(w.acks, deliveries)
}

func (w *writer) send(request *pb.SubscribeRequest) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.wake()
	w.requests = append(w.requests, request)
}

func (w *writer) wake() {
	select {
	case w.hasWork <- struct{}{}:
	default:
	}
}

// run returns at the first failure. The reader learns why the stream has ended.
func (w *writer) run(ctx context.Context, stream pb.ConsumerService_SubscribeClient) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.hasWork:
		}
		w.mutex.Lock()
		acks, requests := w.acks, w.requests
		w.acks, w.requests = nil, nil
		w.mutex.Unlock()
		if len(acks) > 0 {
			ack := &pb.SubscribeRequest_Ack{Ack: &pb.Ack{Ids: acks}}
			requests = append(requests, &pb.SubscribeRequest{Command: ack})
		}
		for _, request := range requests {
			if stream.Send(request) != nil {
				return
			}
		}
	}
}
