package topicwire

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"time"
	"unicode/utf8"
	"unsafe"

	"google.golang.org/protobuf/proto"

	pb "topicwire/v1"
)

// This file reads Batch.packed, whose layout docs/writing-a-client.md describes.
const (
	batchHeadBytes  = 16
	recordHeadBytes = 32
	headerHeadBytes = 8
	null            = -1
)

var little = binary.LittleEndian

func isIntact(packed []byte) bool {
	return len(packed) >= batchHeadBytes && little.Uint32(packed) == crc32.ChecksumIEEE(packed[4:])
}

// unpack needs a batch that is intact. It copies each record, so that a handler which keeps one does not
// keep its batch.
func unpack(from *source, packed []byte) []delivery {
	count, firstID := int(little.Uint32(packed[4:])), little.Uint64(packed[8:])
	all := make([]delivery, 0, count)
	start := uint32(batchHeadBytes + 4*count)
	for index := range count {
		end := little.Uint32(packed[batchHeadBytes+4*index:])
		all = append(all, delivery{deliveryKey{from, firstID + uint64(index)}, bytes.Clone(packed[start:end])})
		start = end
	}
	return all
}

func (d delivery) record() Record {
	head, rest := d.packed[:recordHeadBytes], fields(d.packed[recordHeadBytes:])
	record := Record{
		Topic:     d.partition.Topic,
		Partition: d.partition.Partition,
		Offset:    int64(little.Uint64(head)),
		Retries:   int(little.Uint32(head[16:])),
		delivered: d.deliveryKey,
	}
	if millis := int64(little.Uint64(head[8:])); millis != null {
		record.Timestamp = time.UnixMilli(millis)
	}
	record.Key, record.Value = rest.take(head[20:]), rest.take(head[24:])
	if details := rest.take(head[28:]); len(details) > 0 {
		record.addDetails(details)
	}
	if len(rest) > 0 {
		record.Headers = make([]Header, 0, 2)
	}
	for len(rest) > 0 {
		lengths := rest[:headerHeadBytes]
		rest = rest[headerHeadBytes:]
		// No field of the record reaches these bytes, so they never change.
		encoded := rest.take(lengths)
		name := unsafe.String(unsafe.SliceData(encoded), len(encoded))
		if !utf8.ValidString(name) {
			name = string([]rune(name))
		}
		record.Headers = append(record.Headers, Header{name, rest.take(lengths[4:])})
	}
	return record
}

func (r *Record) addDetails(encoded []byte) {
	var details pb.ConsumedRecord
	if err := proto.Unmarshal(encoded, &details); err != nil {
		// The checksum has passed, so only a fault of the server leads here.
		panic(err)
	}
	r.KeyDecoding, r.ValueDecoding = details.KeyDecoding, details.ValueDecoding
	if origin := details.Origin; origin != nil {
		r.Topic, r.Partition, r.Offset = origin.Topic, origin.GetPartition(), origin.GetOffset()
	}
}

type fields []byte

// take cuts off the next field, whose length is at the start of `length`. It has no spare capacity,
// so that an append cannot overwrite its neighbour.
func (f *fields) take(length []byte) (field []byte) {
	if size := int32(little.Uint32(length)); size != null {
		field, *f = (*f)[:size:size], (*f)[size:]
	}
	return field
}
