package cli

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// workloadStdin returns our standard input, for a supervisor to read. A terminal is
// relayed through a pipe: job control does not reach the supervisor's session, so a
// run in the background would hand the workload what is typed at the shell.
func workloadStdin() (*os.File, error) {
	if !term.IsTerminal(unix.Stdin) {
		return os.Stdin, nil
	}
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	go func() {
		defer w.Close()
		for buf := make([]byte, 4096); ; {
			for inBackground() {
				time.Sleep(100 * time.Millisecond) // reading now would have us stopped
			}
			n, readErr := os.Stdin.Read(buf)
			if _, err := w.Write(buf[:n]); err != nil || readErr != nil {
				return
			}
		}
	}()
	return r, nil
}

func inBackground() bool {
	foreground, err := unix.IoctlGetInt(unix.Stdin, unix.TIOCGPGRP)
	return err == nil && foreground != unix.Getpgrp()
}
