package driver

import (
	"cmp"
	"context"
	"fmt"
	"reflect"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/policy"
)

// A configuredNode is the node as the operator and Nomad describe it. It never changes.
type configuredNode struct {
	*service.Service
	coreMHz float64 // zero if Nomad has not said
}

func (*driver) ConfigSchema(context.Context, *pb.ConfigSchemaRequest) (*pb.ConfigSchemaResponse, error) {
	return &pb.ConfigSchemaResponse{Spec: schemaOf(reflect.TypeFor[service.Config]())}, nil
}

func (*driver) TaskConfigSchema(context.Context, *pb.TaskConfigSchemaRequest) (*pb.TaskConfigSchemaResponse, error) {
	return &pb.TaskConfigSchemaResponse{Spec: schemaOf(reflect.TypeFor[policy.Spec]())}, nil
}

// SetConfig has no effects on the host, because an agent that is starting calls
// it in throwaway processes too. An error stops the agent, so what may be mended
// while it runs, such as the policy, is left to Fingerprint.
func (d *driver) SetConfig(_ context.Context, req *pb.SetConfigRequest) (*pb.SetConfigResponse, error) {
	c, err := decode[service.Config](req.GetMsgpackConfig())
	if err != nil {
		return nil, fmt.Errorf("read the plugin's config: %w", err)
	}
	s, err := service.New(c, d.log)
	if err != nil {
		return nil, err
	}
	s.Quota, s.Forbidden = &d.quota, d.nomadPorts.refreshedEndpoints
	d.node.Store(&configuredNode{s, coreMHz(req.GetNomadConfig().GetDriver().GetTopology())})
	return &pb.SetConfigResponse{}, nil
}

// coreMHz returns what the scheduler counts as one core: the node's total, spread evenly.
func coreMHz(topology *pb.Topology) float64 {
	var total uint64
	for _, core := range topology.GetCores() {
		total += cmp.Or(core.GetBaseSpeed(), core.GetMaxSpeed(), core.GetGuessSpeed())
	}
	return float64(cmp.Or(topology.GetOverrideTotalCompute(), total)) / float64(max(1, len(topology.GetCores())))
}
