// Package pinned downloads programs that are trusted for their checksums.
package pinned

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// A Program is one release of an executable.
type Program struct {
	URL    string
	Size   int64
	SHA256 string
}

// CloudHypervisor is the release that Paddock is tested with, for x86-64.
var CloudHypervisor = Program{
	URL:    "https://github.com/cloud-hypervisor/cloud-hypervisor/releases/download/v53.0/cloud-hypervisor-static",
	Size:   7_062_256,
	SHA256: "448af3d4e59b22c2987f7df94c213ad40fb53a10d437e42b5ee6c4fce7c29ecc",
}

// client gives up soon on a machine that is offline, and is patient with a slow line.
var client = &http.Client{
	Timeout: 5 * time.Minute,
	Transport: &http.Transport{
		Proxy:                 http.ProxyFromEnvironment,
		DialContext:           (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
		TLSHandshakeTimeout:   5 * time.Second,
		ResponseHeaderTimeout: 10 * time.Second,
	},
}

// Install makes one attempt to download the program to path, where it appears only once
// it is verified. With PADDOCK_OFFLINE set it sends nothing, and fails.
func (p Program) Install(ctx context.Context, path string) error {
	if os.Getenv("PADDOCK_OFFLINE") != "" {
		return errors.New("PADDOCK_OFFLINE is set, so nothing is downloaded")
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, p.URL, nil)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("download %s: status %d", p.URL, resp.StatusCode)
	}
	return atomicfile.Write(path, 0o755, func(w io.Writer) error {
		hash := sha256.New()
		if _, err := io.Copy(io.MultiWriter(w, hash), io.LimitReader(resp.Body, p.Size+1)); err != nil {
			return fmt.Errorf("download %s: %w", p.URL, err)
		}
		if hex.EncodeToString(hash.Sum(nil)) != p.SHA256 {
			return fmt.Errorf("%s does not match the pinned SHA-256 %s", p.URL, p.SHA256)
		}
		return nil
	})
}
