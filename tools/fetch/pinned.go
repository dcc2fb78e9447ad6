package main

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/atomicfile"
)

// pinned is a program that is trusted for its checksum, wherever it came from.
type pinned struct {
	url    string
	size   int64
	sha256 string
}

// impatient gives up soon on a machine that is offline, and is patient with a slow line.
var impatient = &http.Client{
	Timeout: 5 * time.Minute,
	Transport: &http.Transport{
		Proxy:                 http.ProxyFromEnvironment,
		DialContext:           (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
		TLSHandshakeTimeout:   5 * time.Second,
		ResponseHeaderTimeout: 10 * time.Second,
	},
}

// install makes one attempt to download the program to path.
func (p pinned) install(ctx context.Context, path string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, p.url, nil)
	if err != nil {
		return err
	}
	resp, err := impatient.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("download %s: status %d", p.url, resp.StatusCode)
	}
	return atomicfile.Write(path, 0o755, func(w io.Writer) error {
		hash := sha256.New()
		if _, err := io.Copy(io.MultiWriter(w, hash), io.LimitReader(resp.Body, p.size+1)); err != nil {
			return fmt.Errorf("download %s: %w", p.url, err)
		}
		if hex.EncodeToString(hash.Sum(nil)) != p.sha256 {
			return fmt.Errorf("%s does not match the pinned SHA-256 %s", p.url, p.sha256)
		}
		return nil
	})
}
