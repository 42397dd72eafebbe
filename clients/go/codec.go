package topicwire

import (
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

const (
	batchField  = 4
	packedField = 9
	// A buffer up to this size is kept for the next event.
	keptBufferBytes = 2 << 20
)

// eventCodec reads the events of one Subscribe stream. The usual codec would allocate for every batch,
// though each record is copied out of it at once. So a Batch's Packed is valid only until the next event.
type eventCodec struct {
	encoding.CodecV2
	buffer []byte
}

func newEventCodec() *eventCodec { return &eventCodec{CodecV2: encoding.GetCodecV2(protocodec.Name)} }

func (c *eventCodec) Unmarshal(data mem.BufferSlice, message any) error {
	encoded := c.buffer[:0]
	if data.Len() > cap(encoded) {
		encoded = make([]byte, 0, data.Len())
	}
	for _, part := range data {
		encoded = append(encoded, part.ReadOnlyData()...)
	}
	if cap(encoded) <= keptBufferBytes {
		c.buffer = encoded
	}
	response := message.(*pb.SubscribeResponse)
	return mergeExcept(encoded, response, batchField, func(encoded []byte) error {
		batch := &pb.Batch{}
		response.Event = &pb.SubscribeResponse_Batch{Batch: batch}
		return mergeExcept(encoded, batch, packedField, func(packed []byte) error {
			batch.Packed = packed
			return nil
		})
	})
}

// mergeExcept gives the content of the field `special` to `take`, and merges the others into the message.
func mergeExcept(encoded []byte, message proto.Message, special protowire.Number, take func([]byte) error) (err error) {
	for len(encoded) > 0 && err == nil {
		number, kind, length := protowire.ConsumeField(encoded)
		if length < 0 {
			return protowire.ParseError(length)
		} else if number == special && kind == protowire.BytesType {
			_, _, tagLength := protowire.ConsumeTag(encoded)
			content, _ := protowire.ConsumeBytes(encoded[tagLength:])
			err = take(content)
		} else {
			err = proto.UnmarshalOptions{Merge: true}.Unmarshal(encoded[:length], message)
		}
		encoded = encoded[length:]
	}
	return err
}
