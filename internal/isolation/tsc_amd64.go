package isolation

func readTSC() uint64
