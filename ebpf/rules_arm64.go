package ebpf

func oldRules() map[int]auditRule { return nil }
