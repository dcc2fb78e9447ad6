package ebpf

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf/btf"
)

// AuditTypes returns, as BTF, the few of a kernel's types that the audit reads, given
// the path of its ELF or BTF file. Indexing them all takes longer than loading the audit.
func AuditTypes(path string) ([]byte, error) {
	kernel, err := btf.LoadSpec(path)
	if err != nil {
		return nil, fmt.Errorf("read the kernel's types: %w", err)
	}
	spec, err := loadAudit()
	if err != nil {
		return nil, err
	}
	var wanted []btf.Type
	for declared, err := range spec.Types.All() {
		if err != nil {
			return nil, err
		}
		if _, ok := declared.(*btf.Struct); !ok || declared.TypeName() == "" {
			continue
		}
		sameName, err := kernel.AnyTypesByName(declared.TypeName())
		if err != nil && !errors.Is(err, btf.ErrNotFound) { // some are the audit's own
			return nil, err
		}
		wanted = append(wanted, sameName...)
	}
	cut := pruner{}
	for i := range wanted {
		wanted[i] = cut.copy(wanted[i])
	}
	builder, err := btf.NewBuilder(wanted, nil)
	if err != nil {
		return nil, fmt.Errorf("keep the kernel's types: %w", err)
	}
	return builder.Marshal(nil, nil)
}

// A pruner copies types without what they point to, which is most of the kernel.
// Relocations follow no pointers. It maps each original to its copy.
type pruner map[btf.Type]btf.Type

func (p pruner) copy(original btf.Type) btf.Type {
	if known, ok := p[original]; ok {
		return known
	}
	pruned := btf.UnderlyingType(original)
	switch t := pruned.(type) {
	case *btf.Pointer:
		pruned = &btf.Pointer{Target: new(btf.Void)}
	case *btf.Array:
		pruned = &btf.Array{Index: t.Index, Type: p.copy(t.Type), Nelems: t.Nelems}
	case *btf.Struct:
		pruned = &btf.Struct{Name: t.Name, Size: t.Size, Members: p.members(t.Members)}
	case *btf.Union:
		pruned = &btf.Union{Name: t.Name, Size: t.Size, Members: p.members(t.Members)}
	}
	p[original] = pruned
	return pruned
}

func (p pruner) members(members []btf.Member) []btf.Member {
	members = slices.Clone(members)
	for i := range members {
		members[i].Type = p.copy(members[i].Type)
	}
	return members
}
