package topicwire

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

const (
	// While handlers have other records to go on with, an ack waits this long for more to join it.
	ackLinger = time.Millisecond
	// So many bytes of Acks share a message. They cannot reach a limit that one alone would not.
	sharedAckBytes = 128 << 10
	// The number of Acks.acks.
	acksField = 1
)

// writer is the one goroutine that sends on a session's stream. It keeps the order of the commands,
// since the server judges an outage by it. The window bounds what waits here.
type writer struct {
	mutex sync.Mutex
	// What waits is in these three, in this order.
	requests    []*pb.SubscribeRequest
	encodedAcks []byte
	ids         []uint64

	isLingering bool
	timer       *time.Timer
	hasWork     chan struct{}
}

func newWriter() *writer {
	w := &writer{hasWork: make(chan struct{}, 1)}
	w.timer = time.AfterFunc(ackLinger, w.flush)
	return w
}

func (w *writer) ack(deliveries []delivery) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.ids = appendIDs(w.ids, deliveries)
	w.linger()
}

func (w *writer) ackWithOutputs(encoded []byte) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.sealIDs()
	w.addAck(encoded)
	w.linger()
}

func (w *writer) send(request *pb.SubscribeRequest) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.sealIDs()
	w.sealAcks()
	w.requests = append(w.requests, request)
	w.flush()
}

// take returns the commands that wait, which are then no longer sent.
func (w *writer) take() (requests []*pb.SubscribeRequest) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.sealIDs()
	w.sealAcks()
	requests, w.requests, w.isLingering = w.requests, nil, false
	return requests
}

func (w *writer) flush() {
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
		for _, request := range w.take() {
			if stream.Send(request) != nil {
				return
			}
		}
	}
}

// linger and the methods below it need the mutex.
func (w *writer) linger() {
	if !w.isLingering {
		w.isLingering = true
		w.timer.Reset(ackLinger)
	}
}

func (w *writer) addAck(encoded []byte) {
	if len(w.encodedAcks)+len(encoded) > sharedAckBytes {
		w.sealAcks()
	}
	w.encodedAcks = protowire.AppendBytes(protowire.AppendTag(w.encodedAcks, acksField, protowire.BytesType), encoded)
}

func (w *writer) sealIDs() {
	if len(w.ids) > 0 {
		// Only text can fail to be encoded.
		encoded, _ := proto.Marshal(&pb.Ack{Ids: w.ids})
		w.addAck(encoded)
		w.ids = w.ids[:0]
	}
}

func (w *writer) sealAcks() {
	if len(w.encodedAcks) > 0 {
		acks := &pb.Acks{}
		// A message writes its unknown fields out as they are.
		acks.ProtoReflect().SetUnknown(w.encodedAcks)
		w.requests = append(w.requests, &pb.SubscribeRequest{Command: &pb.SubscribeRequest_Acks{Acks: acks}})
		w.encodedAcks = make([]byte, 0, min(len(w.encodedAcks), sharedAckBytes))
	}
}
