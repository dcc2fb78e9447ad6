// Package syntax has the regular expressions that policies and plans share.
package syntax

import "github.com/paddock-sandbox/paddock/internal/sys/lazy"

// Name matches the name of a profile, a credential, a volume and the like.
var Name = lazy.Regexp(`^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$`)

// Method matches an HTTP method.
var Method = lazy.Regexp(`^[A-Z][A-Z_-]{0,31}$`)
