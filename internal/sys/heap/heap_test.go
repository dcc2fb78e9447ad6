package heap

import (
	"runtime"
	"testing"
)

func TestACollectionIsNoticed(t *testing.T) {
	before := read(collections)
	noticed := make(chan struct{})
	go func() {
		awaitCollection()
		close(noticed)
	}()
	for {
		select {
		case <-noticed:
			if read(collections) == before || read(allocatedBytes) == 0 {
				t.Error("the metrics show no collection, or no allocation")
			}
			return
		default:
			runtime.GC()
		}
	}
}
