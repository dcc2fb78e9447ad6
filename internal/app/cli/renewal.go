package cli

import (
	"crypto/tls"
	"log/slog"
	"sync"
)

// renewing returns a function that reads the certificate anew, for each handshake. While
// the files make no pair, as halfway through a renewal, it gives the last that they made.
func (f tlsFiles) renewing(last tls.Certificate, log *slog.Logger) func() *tls.Certificate {
	var mu sync.Mutex
	var broken bool
	return func() *tls.Certificate {
		mu.Lock()
		defer mu.Unlock()
		pair, err := tls.LoadX509KeyPair(f.cert, f.key)
		if err == nil {
			last = pair
		} else if !broken {
			log.Error("the certificate cannot be used, so the last good one stays", "file", f.cert, "error", err)
		}
		broken = err != nil
		return new(last)
	}
}
