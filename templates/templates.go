// Package templates holds the sources of the E2B templates that ship with Paddock.
package templates

import _ "embed"

// PythonKernel is the code interpreter's program for a Python context. It needs only the standard library.
//
//go:embed code-interpreter/kernel.py
var PythonKernel string
