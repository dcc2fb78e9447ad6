// Package version names this build.
package version

// Version is a semantic version, as Nomad requires of a plugin.
const Version = "0.1.0"
