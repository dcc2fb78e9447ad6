//go:build !linux

package keyring

import "errors"

// Store needs Linux.
func Store(string, []byte) error { return errors.ErrUnsupported }

// Take needs Linux.
func Take(string) ([]byte, error) { return nil, errors.ErrUnsupported }

// Read needs Linux.
func Read(string) ([]byte, error) { return nil, errors.ErrUnsupported }
