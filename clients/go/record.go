package topicwire

import (
	"time"

	pb "topicwire/v1"
)

// Record is a Kafka record. A nil Key or Value is Kafka's null, and an empty one is empty.
// A record from the retry topic has the topic, partition and offset where it was first read.
type Record struct {
	Topic     string
	Partition int32
	Offset    int64
	// Zero if the record has none.
	Timestamp  time.Time
	Key, Value []byte
	// In their order. A name may repeat.
	Headers []Header
	// Its failed attempts so far.
	Retries int
	// With Decode: the schema, and a Problem if the key or the value could not be made JSON.
	KeyDecoding, ValueDecoding *pb.Decoding

	// A Nack's Record is recognised by this, also in a copy.
	delivered deliveryKey
}

// Header is a record's header. A nil Value is Kafka's null.
type Header struct {
	Name  string
	Value []byte
}

// Output is a record to write. A nil Key or Value is Kafka's null.
type Output struct {
	Topic      string
	Key, Value []byte
	Headers    []Header
	// Nil goes by the key.
	Partition *int32
	// Zero is the present time.
	Timestamp time.Time
	// If it is set, the value is JSON, to be written with a schema. An empty one takes the topic's latest.
	Encode *pb.Encode
}

// TraceContext converts to OpenTelemetry's propagation.MapCarrier.
func (r Record) TraceContext() map[string]string {
	carrier := map[string]string{}
	for _, header := range r.Headers {
		switch header.Name {
		case "traceparent", "tracestate", "baggage":
			if header.Value != nil {
				carrier[header.Name] = string(header.Value)
			}
		}
	}
	return carrier
}

func produceRequests(outputs []Output) []*pb.ProduceRequest {
	var requests []*pb.ProduceRequest
	for at, output := range outputs {
		if at == 0 || outputs[at-1].Topic != output.Topic {
			requests = append(requests, &pb.ProduceRequest{Topic: output.Topic})
		}
		last := requests[len(requests)-1]
		last.Records = append(last.Records, output.message())
	}
	return requests
}

func (o Output) message() *pb.NewRecord {
	record := &pb.NewRecord{Partition: o.Partition, Encode: o.Encode}
	if o.Key != nil {
		record.Key = &pb.NewRecord_KeyBytes{KeyBytes: o.Key}
	}
	if o.Value != nil {
		record.Value = &pb.NewRecord_ValueBytes{ValueBytes: o.Value}
	}
	if !o.Timestamp.IsZero() {
		millis := o.Timestamp.UnixMilli()
		record.TimestampMs = &millis
	}
	for _, header := range o.Headers {
		message := &pb.Header{RawKey: []byte(header.Name)}
		if header.Value != nil {
			message.Value = &pb.Header_ValueBytes{ValueBytes: header.Value}
		}
		record.Headers = append(record.Headers, message)
	}
	return record
}
