// Package title changes the command line that ps shows for this process.
package title

import (
	"os"
	"unsafe"
)

// SetLastArg overwrites the last argument with as much of text as fits. The kernel reads
// arguments from where it first put them, and on Linux os.Args points there too.
func SetLastArg(text string) {
	last := os.Args[len(os.Args)-1]
	room := unsafe.Slice(unsafe.StringData(last), len(last)) //nolint:gosec // nothing else reads that argument
	clear(room[copy(room, text):])
}
