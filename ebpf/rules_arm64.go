package ebpf

func archRules() map[int]auditRule { return nil }
