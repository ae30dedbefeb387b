<?xml version='1.0' encoding='utf-8'?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <mode>annotation</mode>
      <labels>
        <label>
          <name>cat</name>
          <attributes>
            <attribute>
              <name>noisy-det</name>
              <mutable>False</mutable>
              <input_type>text</input_type>
              <default_value />
              <values />
            </attribute>
          </attributes>
        </label>
        <label>
          <name>dog</name>
          <attributes>
            <attribute>
              <name>noisy-det</name>
              <mutable>False</mutable>
              <input_type>text</input_type>
              <default_value />
              <values />
            </attribute>
          </attributes>
        </label>
        <label>
          <name>truck</name>
          <attributes>
            <attribute>
              <name>noisy-det</name>
              <mutable>False</mutable>
              <input_type>text</input_type>
              <default_value />
              <values />
            </attribute>
          </attributes>
        </label>
        <label>
          <name>zebra</name>
          <attributes>
            <attribute>
              <name>noisy-det</name>
              <mutable>False</mutable>
              <input_type>text</input_type>
              <default_value />
              <values />
            </attribute>
          </attributes>
        </label>
      </labels>
    </task>
  </meta>
  <image id="0" name="91b93cb1-00000-1.jpg" width="120" height="90">
    <box xtl="14.00" ytl="14.00" xbr="44.00" ybr="46.00" occluded="0" label="truck">
      <attribute name="noisy-det">n0 loose box (70%)</attribute>
    </box>
    <box xtl="70.00" ytl="10.00" xbr="110.00" ybr="50.00" occluded="0" label="dog">
      <attribute name="noisy-det">n1</attribute>
    </box>
    <box xtl="20.00" ytl="60.00" xbr="50.00" ybr="85.00" occluded="0" label="dog">
      <attribute name="noisy-det">m0 missing (60%)</attribute>
    </box>
  </image>
</annotations>