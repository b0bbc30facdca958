<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS's default segment of 512 kB holds one Features message. A frozen subscriber pins part of
     it, and then the others get their messages ten frames late. No network transport is added, so
     the user's discovery range holds. -->
<profiles xmlns="http://www.eprosima.com">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_segment</transport_id>
      <type>SHM</type>
      <segment_size>4194304</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="feature_frontend" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_segment</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
