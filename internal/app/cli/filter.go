package cli

import (
	"time"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
)

// filterOptions are the flags that choose sandboxes by their records.
type filterOptions struct{ client.QueryText }

func (o *filterOptions) declare(flags *pflag.FlagSet) {
	flags.StringArrayVar(&o.Hosts, "host", nil, "only sandboxes that tried to reach `HOST`, such as pypi.org, '*.example.com:22' or 10.0.0.0/8; may be repeated")
	flags.StringArrayVar(&o.Credentials, "credential", nil, "only sandboxes that used the credential `NAME`; may be repeated")
	flags.StringVar(&o.Verdict, "verdict", "", "only sandboxes with a connection or request that has `VERDICT`: allow or deny")
	flags.StringArrayVar(&o.Labels, "label", nil, "only sandboxes with the label `KEY=VALUE`; may be repeated")
	flags.StringVar(&o.Since, "since", "", "only from `TIME` on: an age such as 90m or 7d, a date, or a time in RFC 3339")
	flags.StringVar(&o.Until, "until", "", "only before `TIME`")
}

// query returns what the flags ask for, in a namespace or, if that is empty, in all.
func (o *filterOptions) query(namespace string) (client.Query, error) {
	return o.Parse(namespace, time.Now())
}
