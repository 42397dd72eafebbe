package topicwire

import (
	"context"
	"sync"

	pb "topicwire/v1"
)

// writer is the one goroutine that sends on a session's stream. It keeps the order of the commands,
// since the server judges an outage by it. The window bounds what waits here.
type writer struct {
	mutex    sync.Mutex
	requests []*pb.SubscribeRequest
	// The last of the requests, if further ids can join it.
	lastAck *pb.Ack
	hasWork chan struct{}
}

func (w *writer) ack(deliveries []delivery) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.lastAck == nil {
		w.wake()
		w.lastAck = &pb.Ack{}
		w.requests = append(w.requests, &pb.SubscribeRequest{Command: &pb.SubscribeRequest_Ack{Ack: w.lastAck}})
	}
	w.lastAck.Ids = appendIDs(w.lastAck.Ids, deliveries)
}

func (w *writer) send(request *pb.SubscribeRequest) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.wake()
	w.requests, w.lastAck = append(w.requests, request), nil
}

// clear drops the commands that the last stream has not taken.
func (w *writer) clear() {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.requests, w.lastAck = nil, nil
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
		requests := w.requests
		w.requests, w.lastAck = nil, nil
		w.mutex.Unlock()
		for _, request := range requests {
			if stream.Send(request) != nil {
				return
			}
		}
	}
}
