package machine

func readTSC() uint64
