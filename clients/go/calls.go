package topicwire

import (
	"context"

	"google.golang.org/grpc/codes"

	pb "topicwire/v1"
)

// Produce returns when all are stored. After an error, some of them may be.
func (c *Client) Produce(ctx context.Context, outputs ...Output) ([]*pb.ProduceResponse_Result, error) {
	var results []*pb.ProduceResponse_Result
	for _, request := range produceRequests(outputs) {
		var response pb.ProduceResponse
		if err := c.call(ctx, pb.ProducerService_Produce_FullMethodName, request, &response); err != nil {
			return results, err
		}
		results = append(results, response.Results...)
		for _, result := range response.Results {
			if result.Problem != nil {
				return results, &Error{codes.Unknown, result.Problem.Reason, result.Problem.Message}
			}
		}
	}
	return results, nil
}

// NewTopic is a topic to create. A number that is zero is the broker's default.
type NewTopic struct {
	Name                          string
	Partitions, ReplicationFactor uint32
	// Kafka's settings for the topic, such as retention.ms.
	Configs map[string]string
	// Without it, a topic that exists is an error.
	IfNotExists bool
}

// CreateTopic returns once the topic can be read and written.
func (c *Client) CreateTopic(ctx context.Context, topic NewTopic) (*pb.Topic, error) {
	request := &pb.CreateTopicRequest{
		Topic:             topic.Name,
		PartitionCount:    topic.Partitions,
		ReplicationFactor: topic.ReplicationFactor,
		IfNotExists:       topic.IfNotExists,
	}
	for name, value := range topic.Configs {
		request.Configs = append(request.Configs, &pb.TopicConfig{Name: name, Value: value})
	}
	var response pb.CreateTopicResponse
	err := c.call(ctx, pb.TopicService_CreateTopic_FullMethodName, request, &response)
	return response.Topic, err
}

// GetLag reads a group's lag afresh. A number that is nil in the result is unknown, and not zero.
func (c *Client) GetLag(ctx context.Context, group string) (*pb.GroupLag, error) {
	request := &pb.GetLagRequest{Groups: &pb.GroupFilter{Ids: []string{group}}}
	var response pb.GetLagResponse
	if err := c.call(ctx, pb.LagService_GetLag_FullMethodName, request, &response); err != nil {
		return nil, err
	} else if len(response.Groups) == 0 {
		return nil, &Error{codes.Internal, "", "the server's answer has no group"}
	}
	return response.Groups[0], nil
}

// ListGroups returns the groups whose whole id matches the regular expression, or all if that is
// empty. It fails if a broker does not answer, since the list would be incomplete.
func (c *Client) ListGroups(ctx context.Context, pattern string) ([]*pb.GroupSummary, error) {
	request := &pb.ListGroupsRequest{}
	if pattern != "" {
		request.Groups = &pb.GroupFilter{Pattern: pattern}
	}
	var groups []*pb.GroupSummary
	for {
		var page pb.ListGroupsResponse
		if err := c.call(ctx, pb.GroupService_ListGroups_FullMethodName, request, &page); err != nil {
			return nil, err
		} else if len(page.Problems) > 0 {
			return nil, &Error{codes.Unknown, page.Problems[0].Reason, page.Problems[0].Message}
		}
		groups = append(groups, page.Groups...)
		if request.PageToken = page.NextPageToken; request.PageToken == "" {
			return groups, nil
		}
	}
}

// GroupDeletion says which groups to delete: by id, by a regular expression for a whole id, or both.
type GroupDeletion struct {
	IDs     []string
	Pattern string
	DryRun  bool
}

// DeleteGroups returns a result for each group. One with members is kept, and so is one that the
// Pattern takes and that was active in the last 10 minutes.
func (c *Client) DeleteGroups(ctx context.Context, groups GroupDeletion) (*pb.DeleteGroupsResponse, error) {
	request := &pb.DeleteGroupsRequest{Groups: &pb.GroupFilter{Ids: groups.IDs, Pattern: groups.Pattern}, DryRun: groups.DryRun}
	var response pb.DeleteGroupsResponse
	if err := c.call(ctx, pb.GroupService_DeleteGroups_FullMethodName, request, &response); err != nil {
		return nil, err
	}
	return &response, nil
}
