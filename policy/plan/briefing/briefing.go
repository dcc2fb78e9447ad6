// Package briefing describes a sandbox's rules, in words meant for an agent's prompt.
package briefing

import (
	"strings"
	"text/template"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The files by which a workload learns of the rules.
const (
	// Path holds the Text.
	Path = "/run/paddock/policy.md"
	// DeniedPath lists the latest denials, for a protocol that has no way to say why.
	DeniedPath = "/run/paddock/denied"
)

const source = `# This sandbox

## Network
{{with .Egress}}
{{if .Observe}}Any public host can be reached, and every connection is recorded.
{{else if .Allow}}Only these destinations can be reached, on ports 80 and 443 unless a port is given:

{{range .WithoutFallbacks.Allow}}- {{.}}
{{end}}{{else}}No host can be reached.
{{end}}
{{- template "restrictions" .}}{{with .Profile}}{{template "restrictions" .}}{{end}}
Only TCP leaves: UDP, QUIC and ping do not. No proxy settings are needed. A refused HTTP request gets a 403 that
says why, and ` + DeniedPath + ` lists recent refusals. Only the task's owner or an operator can change these rules:
if a person could grant a host, its refusal says how to ask.
HTTPS is inspected. If a program rejects a certificate, have it trust /run/paddock/ca-bundle.pem.
{{with .AsOfText}}PyPI, npm and the Go proxy answer as they would have at {{.}}. Later releases cannot be installed.
{{end}}{{end}}
{{- with .Credentials}}
## Credentials

These are added to HTTPS requests and logins outside the sandbox. Their values cannot be read here.

{{range .}}- {{.Name}}, {{if .OnlyFallback}}only as a fallback{{else}}for{{range .Hosts}} {{.}}{{end}}{{with .Env}}; ${{.}} holds a placeholder to use as the key{{end}}{{end}}
{{- if .PresentsCertificate}}; connect with TLS and no client certificate, since one is presented for you{{end}}
{{- with .Fallback}}; {{.Credential}} answers when it is out of credit or down{{end}}
{{- if eq .Protocol "postgres"}}; connect to PostgreSQL there as any user, with no password{{with .Postgres.Database}}; only the database {{.}}{{end}}
{{- if .GuardsRole}}; no ALTER ROLE, DO, CREATE FUNCTION or CREATE PROCEDURE{{end}}{{end}}
{{- if eq .Protocol "ssh"}}; use SSH there with no key, which logs in as {{.SSH.User}}, with no shell or forwarding
{{- if .Forge}}; only git{{else}}; only the commands {{printf "%q" .SSH.Commands}}{{end}}{{end}}
{{- with .MaxRequests}}; at most {{.}} requests{{end}}{{with .MaxRequestsPerMinute}}; at most {{.}} a minute{{end}}
{{- with .MaxTokens}}; at most {{.}} tokens{{end}}{{with .Budget}}; at most {{.}}{{end}}{{range .Rules}}; only {{.}}{{end}}
{{- with .Forge}}{{with .Repos}}; only the repositories {{.}}{{end}}{{with .PushBranches}}; pushes only to the branches {{.}}{{end}}{{end}}
{{- range .Approvals}}; {{.Requests}} waits up to {{.Timeout}} for a person's approval{{end}}
{{end}}{{end}}
## Limits
{{with .Limits}}
- Time: {{if .HasTimeout}}{{.Timeout}}{{else}}unlimited{{end}}{{with .CPUTime}}, and {{.}} of CPU time{{end}}
- CPUs: {{printf "%.3g" .MaxCPUs}}
- Memory: {{.Memory}}, of which the sandbox itself takes {{$.Isolation.MemoryOverhead .Memory}}
- Disk: {{.Disk}}
- Processes and threads: {{.Pids}}
- Standard output and error: {{.Output}}
{{end}}{{with .Egress.Budget}}- Connections: {{if eq .Connections unlimited}}unlimited{{else}}{{.Connections}}{{end}}, at most {{.ConnectionsPerSecond}} a second, sending {{.BytesSent}} in all
{{end}}
{{- define "restrictions"}}{{range .Deny}}
Never allowed: {{.}}
{{end}}{{range .Rules}}
Restricted to some requests: {{.}}
{{end}}{{end}}`

// Text returns the rules of a plan, as Markdown.
func Text(p plan.Plan) (string, error) {
	var text strings.Builder
	funcs := template.FuncMap{"unlimited": func() int { return plan.Unlimited }}
	err := template.Must(template.New("briefing").Funcs(funcs).Parse(source)).Execute(&text, p)
	return text.String(), err
}
